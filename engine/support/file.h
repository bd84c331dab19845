#pragma once

#include "engine/support/arithmetic.h"
#include "engine/support/json.h"

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace shardscope {

namespace fs = std::filesystem;

/// Tells whether a file was replaced or written to.
struct FileStamp {
    Index size = 0;
    Index modifiedNs = 0;
    std::uint64_t inode = 0;
    bool operator==(const FileStamp&) const = default;
};

/// An open file. Reads and writes take offsets, so threads can share it. Errors name the path.
class FileHandle {
public:
    /// Refuses all but regular files, because opening a pipe that has a shard's name must not hang.
    static FileHandle openToRead(const fs::path& path);
    /// Creates the file if it is missing, and keeps what it holds.
    static FileHandle openToWrite(const fs::path& path);

    FileHandle(FileHandle&& other) noexcept;
    FileHandle& operator=(FileHandle&& other) noexcept;
    ~FileHandle();

    const fs::path& path() const { return m_path; }
    int descriptor() const { return m_descriptor; }
    FileStamp stamp() const;

    /// Fills all of `into`, or throws.
    void readAt(Index offset, std::span<std::byte> into) const;
    std::string readAt(Index offset, Index bytes) const;
    void writeAt(Index offset, std::span<const std::byte> data) const;
    void writeAt(Index offset, std::string_view data) const { writeAt(offset, std::as_bytes(std::span(data))); }
    void sync() const;
    /// Reports what the destructor cannot: NFS tells of a full disk only here.
    void close();

private:
    FileHandle(fs::path path, int flags);

    fs::path m_path;
    int m_descriptor;
};

/// A network file system no longer knows a file or folder that this machine has looked up.
struct StaleHandle : Error {
    StaleHandle() : Error(Kind::Input, "the file system keeps answering: Stale file handle") {}
};

/// Makes a system call that returns -1 on failure. NFS fails with ESTALE where another machine has replaced a folder on
/// the way, and looks the path up afresh at the next call. Throws StaleHandle if that does not help.
int unlessStale(const std::function<int()>& call);

/// A new folder that only this user can enter. It goes with its content when this is destroyed.
class TemporaryFolder {
public:
    TemporaryFolder();
    ~TemporaryFolder();
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;

    const fs::path& path() const { return m_path; }

private:
    fs::path m_path;
};

/// Opens a file that another machine has made. NFS may deny for a minute that it exists, so this waits that long.
FileHandle openWhenVisible(const fs::path& path);

inline constexpr std::string_view objectScheme = "s3://";
bool isObjectUrl(std::string_view path);
/// Makes a user's path mean the same in any working folder. An object's URL already does.
std::string absolutePath(const std::string& path);

/// Throws if the file is gone.
FileStamp stampOf(const fs::path& path);
inline constexpr Index defaultFileLimit = Index{256} << 20;
/// Returns the size of the named file, or refuses it if that is over the limit.
Index sizeWithin(Index limit, Index size, std::string_view name);

/// These refuse a file larger than `limit`. Text is decoded as by decodeText().
std::string readFile(const fs::path& path, Index limit = defaultFileLimit);
std::string readText(const fs::path& path, Index limit = defaultFileLimit);
Json readJson(const fs::path& path, Index limit = defaultFileLimit);

/// Readers see the old content or the new, never a part.
void replaceFile(const fs::path& path, std::string_view content);
/// Makes a file's content, or a folder's entries, durable.
void syncPath(const fs::path& path);
/// Returns the running program, beside which the other two lie.
fs::path executablePath();

} // namespace shardscope
