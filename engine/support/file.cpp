#include "engine/support/file.h"

#include "engine/support/portable_copy.h"

#include "engine/support/text.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <utility>

namespace shardscope {
namespace {

FileStamp stampFrom(const struct stat& status) {
    return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec, status.st_ino};
}

/// O_NONBLOCK keeps a pipe from hanging us. It also keeps us from waiting while a file server gives up its lease on a
/// regular file, so such a file is opened again without it.
int openDescriptor(const fs::path& path, int flags) {
    const int descriptor = unlessStale([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
    if (std::error_code ignored; descriptor >= 0 || errno != EWOULDBLOCK || !fs::is_regular_file(path, ignored))
        return descriptor;
    return static_cast<int>(TEMP_FAILURE_RETRY(::open(path.c_str(), (flags & ~O_NONBLOCK) | O_CLOEXEC, 0666)));
}

} // namespace

FileHandle::FileHandle(fs::path path, int flags)
    : m_path(std::move(path)), m_descriptor(openDescriptor(m_path, flags)) {
    if (m_descriptor < 0)
        refuse("cannot open {}: {}", m_path.string(), std::strerror(errno));
}

FileHandle FileHandle::openToRead(const fs::path& path) {
    FileHandle file(path, O_RDONLY | O_NONBLOCK);
    struct stat status{};
    if (::fstat(file.m_descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        refuse("cannot read {}: it is not a regular file", path.string());
    // In non-blocking mode, a file system that recalls files from tape may fail a read instead of waiting.
    ::fcntl(file.m_descriptor, F_SETFL, 0);
    return file;
}

FileHandle FileHandle::openToWrite(const fs::path& path) {
    return {path, O_WRONLY | O_CREAT};
}

FileHandle::FileHandle(FileHandle&& other) noexcept
    : m_path(std::move(other.m_path)), m_descriptor(std::exchange(other.m_descriptor, -1)) {}

FileHandle& FileHandle::operator=(FileHandle&& other) noexcept {
    std::swap(m_path, other.m_path);
    std::swap(m_descriptor, other.m_descriptor);
    return *this;
}

FileHandle::~FileHandle() {
    if (m_descriptor >= 0)
        ::close(m_descriptor);
}

void FileHandle::close() {
    if (::close(std::exchange(m_descriptor, -1)) != 0)
        fail("cannot write {}: {}", m_path.string(), std::strerror(errno));
}

FileStamp FileHandle::stamp() const {
    struct stat status{};
    if (::fstat(m_descriptor, &status) != 0)
        fail("cannot examine {}: {}", m_path.string(), std::strerror(errno));
    return stampFrom(status);
}

void FileHandle::readAt(Index offset, std::span<std::byte> into) const {
    while (!into.empty()) {
        const ssize_t count = TEMP_FAILURE_RETRY(::pread(m_descriptor, into.data(), into.size(), offset));
        if (count < 0 && errno == ESTALE)
            throw StaleHandle();
        if (count < 0)
            fail("cannot read {}: {}", m_path.string(), std::strerror(errno));
        if (count == 0)
            fail("{} ends before byte {}", m_path.string(), offset + std::ssize(into));
        into = into.subspan(static_cast<std::size_t>(count));
        offset += count;
    }
}

std::string FileHandle::readAt(Index offset, Index bytes) const {
    std::string data(static_cast<std::size_t>(bytes), '\0');
    readAt(offset, std::as_writable_bytes(std::span(data)));
    return data;
}

void FileHandle::writeAt(Index offset, std::span<const std::byte> data) const {
    while (!data.empty()) {
        const ssize_t count = TEMP_FAILURE_RETRY(::pwrite(m_descriptor, data.data(), data.size(), offset));
        if (count < 0)
            fail("cannot write {}: {}", m_path.string(), std::strerror(errno));
        data = data.subspan(static_cast<std::size_t>(count));
        offset += count;
    }
}

void FileHandle::sync() const {
    if (::fsync(m_descriptor) != 0)
        fail("cannot write {}: {}", m_path.string(), std::strerror(errno));
}

int unlessStale(const std::function<int()>& call) {
    for (int attempt = 0; attempt < 8; ++attempt) {
        if (const int result = call(); result >= 0 || errno != ESTALE)
            return result;
        std::this_thread::sleep_for(std::chrono::milliseconds(1 << attempt));
    }
    throw StaleHandle();
}

TemporaryFolder::TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "shardscope-XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr)
        fail("cannot make {}: {}", pattern, std::strerror(errno));
    m_path = pattern;
}

TemporaryFolder::~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(m_path, ignored);
}

FileHandle openWhenVisible(const fs::path& path) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(65);
    std::error_code error;
    // Opening its folder makes NFS ask the server again. A host that lacks even that is not waited for.
    while (!fs::exists(path, error) && (fs::directory_iterator(path.parent_path(), error), !error) &&
           std::chrono::steady_clock::now() < deadline)
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return FileHandle::openToRead(path);
}

bool isObjectUrl(std::string_view path) {
    return lowerCase(path.substr(0, objectScheme.size())) == objectScheme;
}

std::string absolutePath(const std::string& path) {
    return isObjectUrl(path) ? path : fs::absolute(path).string();
}

FileStamp stampOf(const fs::path& path) {
    struct stat status{};
    if (unlessStale([&] { return ::stat(path.c_str(), &status); }) != 0)
        fail("cannot examine {}: {}", path.string(), std::strerror(errno));
    return stampFrom(status);
}

Index sizeWithin(Index limit, Index size, std::string_view name) {
    if (size > limit)
        refuse("{} has {}, over the limit of {}", name, formatBytes(size), formatBytes(limit));
    return size;
}

std::string readFile(const fs::path& path, Index limit) {
    const FileHandle file = FileHandle::openToRead(path);
    return file.readAt(0, sizeWithin(limit, file.stamp().size, path.native()));
}

std::string readText(const fs::path& path, Index limit) {
    return decodeText(readFile(path, limit));
}

Json readJson(const fs::path& path, Index limit) {
    return parseJson(readText(path, limit), path.native());
}

void replaceFile(const fs::path& path, std::string_view content) {
    const fs::path partial = path.parent_path() / fmt::format(".{}.{}.partial", path.filename().string(), ::gettid());
    fs::remove(partial);
    FileHandle file = FileHandle::openToWrite(partial);
    file.writeAt(0, content);
    file.sync();
    file.close();
    fs::rename(partial, path);
}

void syncPath(const fs::path& path) {
    const int descriptor = openDescriptor(path, O_RDONLY);
    // Some file systems cannot sync a folder, and say so with EINVAL.
    const int error = descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL) ? errno : 0;
    if (descriptor >= 0)
        ::close(descriptor);
    if (error != 0)
        fail("cannot write {}: {}", path.string(), std::strerror(error));
}

fs::path executablePath() {
    const fs::path running = fs::read_symlink("/proc/self/exe");
    // The kernel ran a portable copy's loader, and only the script above it can start the program again.
    return running.filename() == portableLoaderName ? running.parent_path().parent_path() / "shardscope" : running;
}

} // namespace shardscope
