#include "engine/layout/checksum_audit.h"
#include "engine/layout/tensor_reader.h"

#include <sys/resource.h>

#include <deque>
#include <mutex>

namespace shardscope {
namespace {

std::size_t poolCapacity() {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    return std::clamp<std::size_t>(limit.rlim_cur / 4, 4, 16'384);
}

void requireThere(const File& file) {
    if (!file.location.exists())
        fail("{} vanished while it was being read", file.location.string());
}

void requireUnchanged(const File& file, const FileStamp& now) {
    if (now != file.stamp)
        fail("{} changed while it was being read", file.location.string());
}

} // namespace

struct SourceFiles::Pool {
    std::shared_ptr<const Input> open(FileId id, const File& file) {
        std::unique_lock lock(mutex);
        if (handles[id])
            return handles[id];
        lock.unlock();
        requireThere(file);
        const std::shared_ptr<const Input> handle = file.location.open();
        requireUnchanged(file, handle->stamp());
        lock.lock();
        if (opened.size() >= capacity) {
            handles[opened.front()].reset();
            opened.pop_front();
        }
        opened.push_back(id);
        return handles[id] = handle;
    }

    std::vector<std::shared_ptr<const Input>> handles;
    std::deque<FileId> opened;
    std::size_t capacity = poolCapacity();
    std::mutex mutex;
};

SourceFiles::SourceFiles(const Layout& layout, ChecksumAudit* audit)
    : m_layout(layout), m_audit(audit), m_pool(std::make_unique<Pool>()) {
    m_pool->handles.resize(layout.files.size());
}

SourceFiles::~SourceFiles() = default;

void SourceFiles::read(FileId id, std::int32_t recordId, Index offset, std::span<std::byte> into) {
    const File& file = m_layout.files[id];
    if (recordId < 0)
        fail("{} is {}", file.name, file.status == FileStatus::Missing ? "missing" : "damaged");
    const Record& record = file.records[recordId];
    if (offset < 0 || offset + std::ssize(into) > record.bytes)
        fail("{}: bytes {} to {} lie outside a record of {} bytes", file.name, offset, offset + std::ssize(into),
             record.bytes);
    m_pool->open(id, file)->read(record.offset + offset, into);
    if (m_audit && record.crc)
        m_audit->note(id, recordId, offset, into);
}

void SourceFiles::checkUnchanged() const {
    for (const File& file : m_layout.files) {
        if (file.status != FileStatus::Ok || file.location.empty())
            continue;
        requireThere(file);
        requireUnchanged(file, file.location.stamp());
    }
}

} // namespace shardscope
