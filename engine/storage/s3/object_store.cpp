#include "engine/storage/s3/object_store.h"

#include "engine/storage/s3/object_input.h"
#include "engine/storage/s3/object_output.h"
#include "engine/support/task.h"
#include "engine/support/text.h"

#include <dlfcn.h>

#include <re2/re2.h>

namespace shardscope::s3 {
namespace {

Client& connectedClient() {
    static Client& client = []() -> Client& {
        if (const std::optional<std::string> problem = loadModule())
            throw StorageFailure("this build cannot reach object stores; see the manual's page on them. " + *problem);
        void* entry = ::dlsym(::dlopen(moduleName, RTLD_NOW), "shardscopeConnectS3");
        return *reinterpret_cast<decltype(&shardscopeConnectS3)>(entry)();
    }();
    return client;
}

class UploadShare : public OutputShare {
public:
    UploadShare(Client& client, const Json& ticket, Index memory)
        : m_uploads(std::make_shared<Uploads>(client, memory)), m_destination(ticket["destination"].string()) {
        m_uploads->adopt(ticket["uploads"]);
    }

    Location location() const override { return {m_uploads, m_destination}; }
    Json receipt() override { return m_uploads->describe(false); }

private:
    std::shared_ptr<Uploads> m_uploads;
    std::string m_destination;
};

class ObjectStore : public SharedStore {
public:
    std::string prefix() const override { return std::string(objectScheme); }
    bool isDistant() const override { return true; }

    void forget() const override {
        if (const std::scoped_lock lock(m_mutex); m_catalog)
            m_catalog->forget();
    }

    EntryKind kindOf(const Location& location) const override {
        return location.empty()                       ? EntryKind::Missing
               : catalog().isFolder(pathOf(location)) ? EntryKind::Folder
               : catalog().file(location.key())       ? EntryKind::File
                                                      : EntryKind::Missing;
    }

    std::vector<FolderEntry> list(const Location& location) const override {
        const auto folder = catalog().folder(pathOf(location));
        if (folder->empty() && (folder->isDenied || location.parent() != location))
            refuse("cannot list {}: {}", location.string(), folder->isDenied ? "access is denied" : "no such folder");
        std::vector<FolderEntry> entries;
        for (const std::string& name : folder->folders)
            entries.push_back({name, true});
        for (const auto& [name, object] : folder->files)
            if (!folder->folders.contains(name))
                entries.push_back({name});
        // A writer's marker and notes are no content.
        std::erase_if(entries, [](const FolderEntry& entry) { return entry.name.ends_with(publishingMarker); });
        return entries;
    }

    FileStamp stampOf(const Location& location) const override {
        if (kindOf(location) != EntryKind::Folder)
            return s3::stampOf(objectAt(location));
        const auto folder = catalog().folder(location.key());
        std::string entries;
        for (const std::string& name : folder->folders)
            entries += name + '/';
        for (const auto& [name, object] : folder->files)
            entries += name + object.etag;
        return {.inode = std::hash<std::string>()(entries)};
    }

    std::unique_ptr<Input> open(const Location& file) const override {
        return std::make_unique<ObjectInput>(connectedClient(), file, objectAt(file));
    }

    void requireSource(const Location& given) const override {
        const Location location = resolve(given);
        std::vector around{location};
        while (around.back().parent() != around.back())
            around.push_back(around.back().parent());
        const auto check = [&](Index at, int) {
            const Location& folder = around[at];
            if (at == 0 && kindOf(folder) == EntryKind::Missing)
                refuse("cannot open {}: {}", folder.string(),
                       catalog().folder(folder.key())->isDenied ? "these credentials may not list it"
                                                                : "no such file or folder");
            if (catalog().file((folder / publishingMarker).key()))
                refuse("{} is the unfinished output of a conversion", folder.string());
        };
        parallelFor(std::ssize(around), check, distantRequests);
    }

    Location resolve(const Location& location) const override {
        const std::vector<std::string> names = split(pathOf(location), '/');
        if (std::ranges::any_of(names, [](const auto& name) { return name.empty() || name == "." || name == ".."; }))
            refuse("{} has an empty name, . or .. in it, which an object store takes literally", location.string());
        return location;
    }

    std::vector<Finding> obstaclesAt(const Location& destination, Index, bool replace) const override {
        if (catalog().folder(pathOf(destination))->isDenied)
            return {{.code = "destination_denied",
                     .message = fmt::format("these credentials may not list {}", destination.string()),
                     .advice = "They need s3:ListBucket, to tell what the output would replace."}};
        if (!replace && (destination.isFile() || !destination.listIfReadable().empty()))
            return {existingDestination(destination)};
        return {};
    }

    std::unique_ptr<SharedOutput> beginSharedOutput(const Location& destination,
                                                    const OutputOptions& options) override {
        return std::make_unique<ObjectOutput>(connectedClient(), catalog(), resolve(destination), options);
    }

    std::unique_ptr<OutputShare> joinOutput(const Json& ticket, const OutputOptions& options) override {
        return std::make_unique<UploadShare>(connectedClient(), ticket, options.memory);
    }

    Index cutUnitOf(Index size, bool isRewritten) const override { return isRewritten ? size : partBytesOf(size); }

    void post(const Location& note, std::string_view text) override {
        connectedClient().put(pathOf(note), text, false);
        forget();
    }

    std::string collect(const Location& note) const override {
        return connectedClient().get(pathOf(note)).value_or("");
    }

private:
    /// The bucket's name becomes part of a URL as it is.
    static const std::string& pathOf(const Location& location) {
        static const RE2 bucket(R"([A-Za-z0-9][\w.-]*)");
        if (!RE2::FullMatch(location.key().substr(0, location.key().find('/')), bucket))
            refuse("a path in an object store starts with the name of a bucket, as in s3://bucket/prefix");
        return location.key();
    }

    Catalog& catalog() const {
        const std::scoped_lock lock(m_mutex);
        return m_catalog ? *m_catalog : m_catalog.emplace(connectedClient());
    }

    Object objectAt(const Location& file) const {
        std::optional<Object> object = catalog().file(pathOf(file));
        if (!object)
            refuse("cannot open {}: no such file", file.string());
        return std::move(*object);
    }

    mutable std::mutex m_mutex;
    mutable std::optional<Catalog> m_catalog;
};

} // namespace

std::optional<std::string> loadModule() {
    return ::dlopen(moduleName, RTLD_NOW) != nullptr ? std::nullopt : std::optional<std::string>(::dlerror());
}

} // namespace shardscope::s3

const std::shared_ptr<shardscope::Store>& shardscope::objectStore() {
    static const std::shared_ptr<Store> store = std::make_shared<s3::ObjectStore>();
    return store;
}
