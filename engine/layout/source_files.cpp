#include "engine/layout/checksum_audit.h"
#include "engine/layout/prefetch.h"
#include "engine/storage/store.h"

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

SourceFiles::SourceFiles(const Layout& layout, std::function<void(FileId, Range)> onRead)
    : m_layout(layout), m_onRead(std::move(onRead)) {}

SourceFiles::~SourceFiles() = default;

std::shared_ptr<const Input> SourceFiles::open(FileId file) {
    return m_pool->open(file, m_layout.files[file]);
}

void SourceFiles::read(FileId id, std::int32_t recordId, Index offset, std::span<std::byte> into) {
    const File& file = m_layout.files[id];
    if (recordId < 0)
        fail("{} is {}", file.name, file.status == FileStatus::Missing ? "missing" : "damaged");
    const Record& record = file.records[recordId];
    if (offset < 0 || offset + std::ssize(into) > record.bytes)
        fail("{}: bytes {} to {} lie outside a record of {} bytes", file.name, offset, offset + std::ssize(into),
             record.bytes);
    const Index begin = record.offset + offset;
    if (m_onRead)
        return m_onRead(id, {begin, begin + std::ssize(into)});
    if (!m_prefetch || !m_prefetch->serve(id, begin, into))
        open(id)->read(begin, into);
    if (m_audit && record.crc)
        m_audit->note(id, recordId, offset, into);
}

void SourceFiles::checkUnchanged() const {
    for (const File& file : m_layout.files)
        file.location.store().forget();
    forEachFile(m_layout, std::ssize(m_layout.files), [this](Index id) {
        const File& file = m_layout.files[id];
        if (file.status != FileStatus::Ok || file.location.empty())
            return;
        requireThere(file);
        requireUnchanged(file, file.location.stamp());
    });
}

} // namespace shardscope
