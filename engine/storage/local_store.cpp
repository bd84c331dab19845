#include "engine/storage/staging.h"
#include "engine/support/text.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace shardscope {
namespace {

/// A reader would report an Error as damage to the checkpoint.
template <class Use>
auto reaching(const Location& location, const Use& use) try {
    return use();
} catch (const StaleHandle& error) {
    throw StorageFailure(fmt::format("cannot read {}: {}", location.key(), error.what()));
}

class LocalInput : public Input {
public:
    explicit LocalInput(const Location& file)
        : Input(file), m_file(FileHandle::openToRead(file.key())), m_stamp(m_file.stamp()) {}

    FileStamp stamp() const override { return m_stamp; }

    void read(Index offset, std::span<std::byte> into) const override try {
        m_file.readAt(offset, into);
    } catch (const StaleHandle&) {
        // A handle goes stale when its server fails over, and also when another machine replaces the file.
        const FileHandle again = reaching(location(), [&] { return FileHandle::openToRead(location().key()); });
        if (again.stamp() != m_stamp)
            throw StorageFailure(fmt::format("{} changed while it was being read", location().string()));
        reaching(location(), [&] { again.readAt(offset, into); });
    }

private:
    FileHandle m_file;
    FileStamp m_stamp;
};

class LocalStream : public OutputStream {
public:
    explicit LocalStream(const fs::path& path) : m_file(FileHandle::openToWrite(path)) {}

    /// Reserving the space finds a full disk early and makes the writes faster. Not every file system can.
    void reserve(Index size) const {
        if (size > 0 && ::fallocate(m_file.descriptor(), 0, 0, size) != 0 &&
            (errno == ENOSPC || errno == EDQUOT || ::ftruncate(m_file.descriptor(), size) != 0))
            fail("cannot write {}: {}", m_file.path().string(), std::strerror(errno));
    }

    void write(Index offset, std::span<const std::byte> data) override { m_file.writeAt(offset, data); }
    void startFlush(Index offset, Index bytes) override {
        ::sync_file_range(m_file.descriptor(), offset, bytes, SYNC_FILE_RANGE_WRITE);
    }
    void close(bool sync) override {
        if (sync)
            m_file.sync();
        m_file.close();
    }

private:
    FileHandle m_file;
};

bool isMountPoint(const fs::path& path) {
    struct statx facts = {};
    return ::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &facts) == 0 &&
           (facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

/// The output may be exchanged for the destination, which would pull the folder from under a shell.
bool holdsWorkplace(const Location& destination) {
    return std::ranges::any_of(std::array<const char*, 2>{".", std::getenv("HOME")}, [&](const char* folder) {
        std::error_code ignored;
        return folder && Location(fs::canonical(folder, ignored)).isWithin(destination);
    });
}

std::optional<Finding> specialDestination(const fs::path& path) {
    const auto because = [&](std::string_view reason, std::string advice) {
        return Finding{.code = "destination_special",
                       .message = fmt::format("{} {}", path.string(), reason),
                       .advice = std::move(advice)};
    };
    if (fs::is_other(fs::status(path)))
        return because("is a device, pipe or socket, and the output is not a stream", "Choose a file or folder.");
    const std::string inside = fmt::format("Name a new one in it, such as {}.", (path / "out").string());
    if (isMountPoint(path))
        return because("is a mount point, which the output cannot replace", inside);
    if (holdsWorkplace(path) && isOccupied(path))
        return because("is or holds your working or home folder, which the output cannot replace", inside);
    return std::nullopt;
}

std::optional<Finding> lackOfSpace(const fs::path& path, Index bytes) {
    fs::path existing = path.parent_path();
    while (!fs::exists(existing))
        existing = existing.parent_path();
    const fs::space_info space = fs::space(existing);
    // What a killed writer left behind is removed first, so its space is not known to be short.
    if (fs::exists(Staging::folderOf(path)) || space.capacity == 0 || !std::cmp_less(space.available, bytes))
        return std::nullopt;
    return Finding{.code = "disk_full",
                   .message = fmt::format("no space: the output needs {}, and {} has {} free", formatBytes(bytes),
                                          existing.string(), formatBytes(static_cast<Index>(space.available)))};
}

class LocalShare : public OutputShare {
public:
    explicit LocalShare(const Json& ticket) : m_output(ticket.string()) {}

    Location location() const override { return m_output; }
    Json receipt() override { return {}; }

private:
    Location m_output;
};

/// Otherwise an output would go into a local folder named "gs:".
void refuseOtherUrl(const Location& location) {
    if (RE2::PartialMatch(location.key(), R"(^[A-Za-z][A-Za-z0-9+]*://)"))
        refuse("{} is neither a path nor an s3:// URL. For another store that speaks S3, set AWS_ENDPOINT_URL",
               location.key());
}

class LocalStore : public SharedStore {
public:
    std::string prefix() const override { return {}; }

    EntryKind kindOf(const Location& location) const override {
        struct stat status{};
        const auto look = [&] { return unlessStale([&] { return ::stat(location.key().c_str(), &status); }); };
        return reaching(location, look) != 0 ? EntryKind::Missing
               : S_ISREG(status.st_mode)     ? EntryKind::File
               : S_ISDIR(status.st_mode)     ? EntryKind::Folder
                                             : EntryKind::Other;
    }

    std::vector<FolderEntry> list(const Location& folder) const override {
        std::error_code error;
        const fs::directory_iterator found(folder.key(), error);
        if (error)
            refuse("cannot list {}: {}", folder.key(), error.message());
        std::vector<FolderEntry> entries;
        for (const fs::directory_entry& entry : found)
            entries.push_back({entry.path().filename(), entry.is_directory(error), entry.is_symlink(error)});
        return entries;
    }

    FileStamp stampOf(const Location& location) const override {
        return reaching(location, [&] { return shardscope::stampOf(location.key()); });
    }

    std::unique_ptr<Input> open(const Location& file) const override {
        return reaching(file, [&] { return std::make_unique<LocalInput>(file); });
    }

    void requireSource(const Location& location) const override {
        refuseOtherUrl(location);
        if (std::error_code error; kindOf(location) == EntryKind::Missing && !fs::exists(location.key(), error))
            refuse("cannot open {}: {}", location.key(), error ? error.message() : "no such file or folder");
        if (Staging::contains(location.key()))
            refuse("{} is the unfinished output of a conversion", location.key());
    }

    Location resolve(const Location& location) const override {
        refuseOtherUrl(location);
        fs::path path = fs::absolute(location.key());
        if (!path.has_filename())
            path = path.parent_path();
        if (path.filename() == "." || path.filename() == ".." || Location(path).isFolder())
            return fs::canonical(path);
        return fs::weakly_canonical(path.parent_path()) / path.filename();
    }

    Location followLink(const Location& resolved) const override {
        return fs::is_symlink(resolved.key()) ? fs::weakly_canonical(resolved.key()) : resolved;
    }

    std::vector<Finding> obstaclesAt(const Location& destination, Index bytes, bool replace) const override {
        if (std::optional<Finding> special = specialDestination(destination.key()))
            return {std::move(*special)};
        std::vector<Finding> obstacles;
        if (!replace && isOccupied(destination.key()))
            obstacles.push_back(existingDestination(destination));
        if (std::optional<Finding> full = lackOfSpace(destination.key(), bytes))
            obstacles.push_back(std::move(*full));
        return obstacles;
    }

    std::unique_ptr<SharedOutput> beginSharedOutput(const Location& destination, const OutputOptions&) override {
        return std::make_unique<Staging>(destination.key());
    }

    std::unique_ptr<OutputShare> joinOutput(const Json& ticket, const OutputOptions&) override {
        return std::make_unique<LocalShare>(ticket);
    }

    /// A network file system corrupts a page that two machines write, and no page is larger than this.
    Index cutUnitOf(Index, bool) const override { return 64 << 10; }

    /// Writes in place and closes. NFS shows that at once to the next reader, and a new name only after a minute.
    void post(const Location& note, std::string_view text) override {
        FileHandle file = FileHandle::openToWrite(note.key());
        file.writeAt(0, text);
        file.close();
    }

    std::string collect(const Location& note) const override {
        const FileHandle file = openWhenVisible(note.key());
        return file.readAt(0, file.stamp().size);
    }

    std::unique_ptr<OutputStream> create(const Location& file, Index size) override {
        fs::create_directories(file.parent().key());
        fs::remove(file.key());
        auto stream = std::make_unique<LocalStream>(file.key());
        stream->reserve(size);
        return stream;
    }

    std::unique_ptr<OutputStream> reopen(const Location& file, Index size) override {
        if (openWhenVisible(file.key()).stamp().size != size)
            fail("{} was not prepared with {} bytes", file.key(), size);
        return std::make_unique<LocalStream>(file.key());
    }
};

} // namespace

Store& localStore() {
    static LocalStore store;
    return store;
}

} // namespace shardscope
