#include "engine/storage/s3/object_input.h"

#include "engine/support/task.h"
#include "engine/support/thread_pool.h"

#include <algorithm>
#include <functional>

namespace shardscope::s3 {
namespace {

/// Both ends of a file are parsed in small steps.
constexpr Index endBytes = 4 << 10;
/// Reading over a gap of this size costs much less than another request.
constexpr Index cheapGap = 2 << 10;
constexpr Index mostKeptBytes = 8 << 20;
constexpr std::size_t mostKeptBlocks = 1024;

} // namespace

FileStamp stampOf(const Object& object) {
    return {object.size, object.modifiedSeconds * 1'000'000'000, std::hash<std::string>()(object.etag)};
}

ObjectInput::Block ObjectInput::fetch(ByteRange range) const {
    Block block{range.offset, std::vector<std::byte>(range.bytes)};
    m_client.read(m_object, block.offset, block.bytes);
    return block;
}

const ObjectInput::Block* ObjectInput::blockWith(ByteRange range) const {
    const auto found = std::ranges::find_if(m_blocks, [&](const Block& block) {
        return block.offset <= range.offset && range.end() <= block.offset + std::ssize(block.bytes);
    });
    return found == m_blocks.end() ? nullptr : &*found;
}

void ObjectInput::keep(Block block) const {
    const std::scoped_lock lock(m_mutex);
    m_keptBytes += std::ssize(block.bytes);
    m_blocks.push_front(std::move(block));
    for (; m_keptBytes > mostKeptBytes || m_blocks.size() > mostKeptBlocks; m_blocks.pop_back())
        m_keptBytes -= std::ssize(m_blocks.back().bytes);
}

void ObjectInput::read(Index offset, std::span<std::byte> into) const {
    const ByteRange range{offset, std::ssize(into)};
    if (offset < 0 || range.end() > m_object.size)
        fail("{} ends before byte {}", location().string(), range.end());
    if (into.empty())
        return;
    const auto copyFrom = [&](const Block& block) {
        std::copy_n(block.bytes.begin() + (offset - block.offset), into.size(), into.begin());
    };
    if (const std::scoped_lock lock(m_mutex); const Block* block = blockWith(range))
        return copyFrom(*block);
    const bool isFirst = range.end() <= endBytes;
    if (!isFirst && offset < m_object.size - endBytes)
        return m_client.read(m_object, offset, into);
    Block block = fetch(m_object.size <= 2 * endBytes ? ByteRange{0, m_object.size}
                                                      : ByteRange{isFirst ? 0 : m_object.size - endBytes, endBytes});
    copyFrom(block);
    keep(std::move(block));
}

void ObjectInput::willRead(std::span<const ByteRange> ranges) const {
    std::vector<ByteRange> wanted;
    Index total = 0;
    for (ByteRange range : ranges) {
        range.bytes = std::min(range.bytes, m_object.size - range.offset);
        if (const std::scoped_lock lock(m_mutex); range.offset < 0 || range.bytes <= 0 || blockWith(range))
            continue;
        // What would push out the first ranges is left to be read in its turn.
        if (total += range.bytes + cheapGap; total > mostKeptBytes / 2 || wanted.size() == mostKeptBlocks)
            break;
        if (!wanted.empty() && range.offset >= wanted.back().offset && range.offset <= wanted.back().end() + cheapGap)
            wanted.back().bytes = std::max(wanted.back().end(), range.end()) - wanted.back().offset;
        else
            wanted.push_back(range);
    }
    // Many files are parsed at once, and share these threads.
    static ThreadPool fetchers(2 * distantRequests);
    std::vector<std::future<void>> fetches;
    for (const ByteRange range : wanted)
        fetches.push_back(fetchers.post([this, range] { keep(fetch(range)); }));
    std::ranges::for_each(fetches, &std::future<void>::wait);
    std::ranges::for_each(fetches, &std::future<void>::get);
}

} // namespace shardscope::s3
