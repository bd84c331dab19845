#pragma once

#include "engine/storage/s3/client.h"

#include <chrono>
#include <future>
#include <map>
#include <set>

namespace shardscope::s3 {

/// What lies directly in a folder, by name.
struct Folder {
    std::map<std::string, Object, std::less<>> files;
    std::set<std::string, std::less<>> folders;
    bool isDenied = false;

    bool empty() const { return files.empty() && folders.empty(); }
};

/// Remembers listings, because a reader asks about many names and each request takes tens of milliseconds. Threads
/// share one. Paths have no slash at their end.
class Catalog {
public:
    explicit Catalog(Client& client) : m_client(client) {}

    std::shared_ptr<const Folder> folder(const std::string& path);
    bool isFolder(const std::string& path);
    /// This does not list the folder around the file, which may be huge or closed to us.
    std::optional<Object> file(const std::string& path);
    /// Lists all objects below a folder afresh.
    std::vector<Object> everythingIn(const std::string& path);
    void forget();

private:
    using Listed = std::shared_future<std::shared_ptr<const Folder>>;

    // The caller of these two holds the lock.
    void clear();
    /// Returns an invalid future if the folder has not been asked for.
    Listed known(const std::string& path);

    /// Returns the listing of the file's folder, if that is known or follows from one above it.
    std::shared_ptr<const Folder> knownAround(const std::string& path);
    /// Also lists that folder, once enough questions have been about its entries.
    std::shared_ptr<const Folder> listingAround(const std::string& path);
    Folder listAlone(const std::string& path);
    std::optional<Folder> listWithNeighbours(const std::string& path);

    Client& m_client;
    std::mutex m_mutex;
    std::chrono::steady_clock::time_point m_since;
    std::map<std::string, Listed> m_folders;
    std::map<std::string, std::optional<Object>> m_files;
    /// This counts the requests about the entries of each folder.
    std::map<std::string, int> m_asked;
};

} // namespace shardscope::s3
