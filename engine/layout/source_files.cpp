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

[[noreturn]] void failChanged(const File& file) {
    fail("{} changed while it was being read", file.path.string());
}

} // namespace

struct SourceFiles::Pool {
    std::shared_ptr<const FileHandle> open(FileId id, const File& file) {
        std::unique_lock lock(mutex);
        if (handles[id])
            return handles[id];
        lock.unlock();
        if (!fs::exists(file.path))
            fail("{} vanished while it was being read", file.path.string());
        auto handle = std::make_shared<const FileHandle>(FileHandle::openToRead(file.path));
        if (handle->stamp() != file.stamp)
            failChanged(file);
        lock.lock();
        if (opened.size() >= capacity) {
            handles[opened.front()].reset();
            opened.pop_front();
        }
        opened.push_back(id);
        return handles[id] = handle;
    }

    std::vector<std::shared_ptr<const FileHandle>> handles;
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
    if (file.memory) {
        std::copy_n(file.memory + record.offset + offset, into.size(), into.data());
        return;
    }
    m_pool->open(id, file)->readAt(record.offset + offset, into);
    if (m_audit && record.crc)
        m_audit->note(id, recordId, offset, into);
}

void SourceFiles::checkUnchanged() const {
    for (const File& file : m_layout.files) {
        if (file.status != FileStatus::Ok || file.path.empty())
            continue;
        if (!fs::exists(file.path))
            fail("{} vanished while it was being read", file.path.string());
        if (stampOf(file.path) != file.stamp)
            failChanged(file);
    }
}

} // namespace shardscope
