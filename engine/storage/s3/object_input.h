#pragma once

#include "engine/storage/location.h"
#include "engine/storage/s3/client.h"

#include <deque>
#include <mutex>

namespace shardscope::s3 {

FileStamp stampOf(const Object& object);

/// Reads one version of an object. A header is parsed in many small reads, which it serves from a few blocks.
class ObjectInput : public Input {
public:
    ObjectInput(Client& client, const Location& file, Object object)
        : Input(file), m_client(client), m_object(std::move(object)) {}

    FileStamp stamp() const override { return stampOf(m_object); }
    void read(Index offset, std::span<std::byte> into) const override;
    void willRead(std::span<const ByteRange> ranges) const override;

private:
    struct Block {
        Index offset = 0;
        std::vector<std::byte> bytes;
    };

    Block fetch(ByteRange range) const;
    /// The caller holds the lock.
    const Block* blockWith(ByteRange range) const;
    void keep(Block block) const;

    Client& m_client;
    Object m_object;
    mutable std::mutex m_mutex;
    mutable std::deque<Block> m_blocks;
    mutable Index m_keptBytes = 0;
};

} // namespace shardscope::s3
