#pragma once

#include "engine/checkpoint/plan.h"
#include "engine/checkpoint/tensor_reader.h"

#include <atomic>

namespace shardscope {

/// Writes one file of a plan as chunks, which any threads may take in any order.
class OutputWriter {
public:
    /// `chunkBytes` is a multiple of 64, so that a chunk never starts inside an element.
    OutputWriter(const Plan& plan, FileId file, const fs::path& path, Index chunkBytes, bool sync);

    static Index chunksOf(const File& file, Index chunkBytes);
    /// Returns the bytes written. The last chunk to finish also completes and closes the file.
    Index writeChunk(Index chunk, TensorReader& reader, std::byte* buffer);

private:
    /// A run of the file, and what goes there.
    struct Segment {
        Range bytes;
        std::variant<const Fill*, const FileImage::Literal*, const FileImage::Copy*> source;
    };
    struct PartialCrc {
        std::int32_t record;
        std::uint32_t crc;
        Index bytes;
    };

    void produce(const Segment& segment, Range wanted, TensorReader& reader, std::byte* out) const;
    void complete();

    const File& m_file;
    const FileImage& m_image;
    Index m_chunkBytes;
    bool m_sync;
    FileHandle m_handle;
    std::vector<Fill> m_fills;
    std::vector<Segment> m_segments;
    /// The records that need a CRC, in file order.
    std::vector<std::int32_t> m_checksummed;
    std::vector<std::vector<PartialCrc>> m_crcsByChunk;
    std::atomic<Index> m_chunksLeft;
};

} // namespace shardscope
