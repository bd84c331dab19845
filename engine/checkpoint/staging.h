#pragma once

#include "engine/checkpoint/layout.h"

namespace shardscope {

/// A hidden folder beside a destination, where the output is built so that a half-written one never looks whole.
/// It is locked against other writers, and takes over what a killed one left behind.
class Staging {
public:
    explicit Staging(const fs::path& destination);
    /// Removes whatever was not published.
    ~Staging();
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;

    /// The file or folder to create. It does not exist yet.
    fs::path output() const { return m_folder / "output"; }
    /// For the writer's other files. It does not exist yet either, and is never published.
    fs::path scratch() const { return m_folder / "scratch"; }
    /// Renames the output into place. With `replace`, an existing destination is exchanged for it.
    void publish(bool replace, bool sync);

    /// Whether the path lies in any staging folder.
    static bool contains(const fs::path& path);

private:
    fs::path m_destination;
    fs::path m_folder;
    std::optional<FileHandle> m_lock;
};

/// Absolute, without a trailing slash, and with links resolved except for the last name.
fs::path resolvedDestination(const fs::path& destination);

/// What stands in the way of writing `bytes` there: an existing destination, the source itself, a full disk.
std::vector<Finding> destinationObstacles(const Layout& source, const fs::path& destination, Index bytes, bool force);

/// The names in a destination folder that replacing it would delete, and that the output does not have.
std::vector<std::string> entriesLostBy(const Layout& output, const fs::path& destination);

} // namespace shardscope
