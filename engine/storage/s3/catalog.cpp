#include "engine/storage/s3/catalog.h"

#include <algorithm>
#include <functional>

namespace shardscope::s3 {
namespace {

using namespace std::chrono_literals;

/// Each operation starts afresh anyway. This bounds what a program that uses the library sees.
constexpr auto lifetime = 30s;
/// After so many questions about one folder's entries, it pays to ask about all at once.
constexpr int fewQuestions = 8;
constexpr std::size_t mostEntries = 10'000'000;

std::string parentOf(const std::string& path) {
    return path.substr(0, path.find('/') == std::string::npos ? 0 : path.rfind('/'));
}

std::string_view lastNameOf(std::string_view path) {
    return path.substr(path.rfind('/') + 1);
}

/// A console marks a folder with a key that ends in a slash. The other two would lead out of a folder on a disk.
bool isUsableName(std::string_view name) {
    return !name.empty() && name != "." && name != "..";
}

void addFile(Folder& folder, Object object) {
    if (std::string name(lastNameOf(object.path)); isUsableName(name))
        folder.files.emplace(std::move(name), std::move(object));
}

void addFolder(Folder& folder, std::string_view path) {
    if (isUsableName(lastNameOf(path)))
        folder.folders.emplace(lastNameOf(path));
}

/// Returns false if the listing is denied.
bool forEachPage(Client& client, ListRequest request, const std::function<void(Page&)>& use) {
    std::size_t entries = 0;
    do {
        std::optional<Page> page = client.list(request);
        if (!page)
            return false;
        if (entries += page->objects.size() + page->folders.size(); entries > mostEntries)
            refuse("s3://{} has more than {} entries, which is the limit", request.prefix, mostEntries);
        use(*page);
        request.continuation = page->continuation;
    } while (!request.continuation.empty());
    return true;
}

} // namespace

Catalog::Listed Catalog::known(const std::string& path) {
    if (std::chrono::steady_clock::now() - m_since > lifetime)
        clear();
    const auto found = m_folders.find(path);
    return found == m_folders.end() ? Listed() : found->second;
}

void Catalog::forget() {
    const std::scoped_lock lock(m_mutex);
    clear();
}

void Catalog::clear() {
    m_since = std::chrono::steady_clock::now();
    m_folders.clear();
    m_files.clear();
    m_asked.clear();
}

std::shared_ptr<const Folder> Catalog::knownAround(const std::string& path) {
    for (std::string inner = path, outer; !(outer = parentOf(inner)).empty(); inner = outer) {
        std::unique_lock lock(m_mutex);
        const Listed listed = known(outer);
        lock.unlock();
        if (!listed.valid())
            continue;
        if (listed.get()->isDenied || (inner != path && listed.get()->folders.contains(lastNameOf(inner))))
            break;
        return inner == path ? listed.get() : std::make_shared<const Folder>();
    }
    return nullptr;
}

std::shared_ptr<const Folder> Catalog::folder(const std::string& path) {
    if (const auto around = knownAround(path); around && !around->folders.contains(lastNameOf(path)))
        return std::make_shared<const Folder>();
    std::unique_lock lock(m_mutex);
    Listed listed = known(path);
    if (!listed.valid()) {
        const bool isOneOfMany = !parentOf(path).empty() && ++m_asked[parentOf(path) + '/'] > fewQuestions;
        // The first thread that waits for it does the listing.
        listed = m_folders[path] = std::async(std::launch::deferred, [this, path, isOneOfMany] {
            std::optional<Folder> found = isOneOfMany ? listWithNeighbours(path) : std::nullopt;
            return std::make_shared<const Folder>(found ? std::move(*found) : listAlone(path));
        });
    }
    lock.unlock();
    return listed.get();
}

Folder Catalog::listAlone(const std::string& path) {
    Folder folder;
    folder.isDenied = !forEachPage(m_client, {path + '/'}, [&](Page& page) {
        for (Object& object : page.objects)
            addFile(folder, std::move(object));
        for (const std::string& inner : page.folders)
            addFolder(folder, std::string_view(inner).substr(0, inner.size() - 1));
    });
    return folder;
}

/// A universal checkpoint has a folder for each parameter, and one page has the files of hundreds of them.
std::optional<Folder> Catalog::listWithNeighbours(const std::string& path) {
    const std::string top = parentOf(path);
    std::optional<Page> page = m_client.list({.prefix = top + '/', .recursive = true, .startAfter = path + '/'});
    if (!page || page->objects.empty())
        return std::nullopt;
    const std::string last = page->objects.back().path;
    std::map<std::string, Folder> found;
    for (Object& object : page->objects) {
        for (std::string inner = parentOf(object.path); inner.size() > top.size(); inner = parentOf(inner))
            addFolder(found[parentOf(inner)], inner);
        const std::string folder = parentOf(object.path);
        addFile(found[folder], std::move(object));
    }
    // Keys come in order, so only the folders around the last one may go on.
    std::erase_if(found, [&](const auto& entry) {
        return entry.first == top || (!page->continuation.empty() && last.starts_with(entry.first + '/'));
    });
    auto own = found.extract(path);
    const std::scoped_lock lock(m_mutex);
    for (auto& [name, folder] : found) {
        std::promise<std::shared_ptr<const Folder>> listed;
        listed.set_value(std::make_shared<const Folder>(std::move(folder)));
        m_folders.emplace(name, listed.get_future());
    }
    return own ? std::optional(std::move(own.mapped())) : std::nullopt;
}

std::shared_ptr<const Folder> Catalog::listingAround(const std::string& path) {
    std::shared_ptr<const Folder> around = knownAround(path);
    std::unique_lock lock(m_mutex);
    if (around || parentOf(path).empty() || ++m_asked[parentOf(path)] <= fewQuestions)
        return around;
    lock.unlock();
    around = folder(parentOf(path));
    return around->isDenied ? nullptr : around;
}

bool Catalog::isFolder(const std::string& path) {
    const auto around = listingAround(path);
    return around ? around->folders.contains(lastNameOf(path)) : !folder(path)->empty();
}

std::optional<Object> Catalog::file(const std::string& path) {
    if (parentOf(path).empty())
        return std::nullopt;
    if (const std::scoped_lock lock(m_mutex); !known(parentOf(path)).valid() && m_files.contains(path))
        return m_files.at(path);
    if (const auto around = listingAround(path)) {
        const auto found = around->files.find(lastNameOf(path));
        return found == around->files.end() ? std::nullopt : std::optional(found->second);
    }
    // Unlike HeadObject, a listing says why it fails.
    const Page page = m_client.list({.prefix = path, .most = 1}).value_or(Page());
    const bool exists = !page.objects.empty() && page.objects.front().path == path;
    const std::scoped_lock lock(m_mutex);
    return m_files[path] = exists ? std::optional(page.objects.front()) : std::nullopt;
}

std::vector<Object> Catalog::everythingIn(const std::string& path) {
    std::vector<Object> objects;
    if (!forEachPage(m_client, {.prefix = path + '/', .recursive = true},
                     [&](Page& page) { std::ranges::move(page.objects, std::back_inserter(objects)); }))
        refuse("cannot list s3://{}: access is denied", path);
    return objects;
}

} // namespace shardscope::s3
