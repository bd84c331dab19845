#include "engine/storage/s3/object_output.h"

#include "engine/storage/writer_name.h"
#include "engine/support/task.h"

#include <ranges>

namespace shardscope::s3 {
namespace {

/// A writer on another host that has been publishing for so long is taken for dead.
constexpr Index patienceSeconds = 15 * 60;

} // namespace

ObjectOutput::ObjectOutput(Client& client, Catalog& catalog, Location destination, const OutputOptions& options)
    : m_client(client), m_catalog(catalog), m_destination(std::move(destination)), m_options(options),
      m_writer(newWriterName()), m_uploads(std::make_shared<Uploads>(client, options.memory)) {}

ObjectOutput::~ObjectOutput() {
    m_uploads->abort();
    try {
        removeAll(m_completed);
        if (m_hasTurn && !m_isTorn)
            m_client.remove(marker());
        std::vector<std::string> notes;
        for (const Object& note : m_isShared ? m_catalog.everythingIn(scratch().key()) : std::vector<Object>())
            notes.push_back(note.path);
        removeAll(notes);
    } catch (const std::exception&) {
        // A marker that stays keeps readers away from whatever is left.
    }
    m_catalog.forget();
}

Location ObjectOutput::scratch() const {
    return m_destination.parent() / fmt::format(".{}{}", m_destination.name(), publishingMarker) / m_writer;
}

Json ObjectOutput::share(const std::vector<SharedFile>& files) {
    m_isShared = true;
    for (const SharedFile& file : files)
        m_uploads->create(file.location, file.size);
    m_uploads->beginAll();
    return Json::Object{{"destination", m_destination.key()}, {"uploads", m_uploads->describe(true)}};
}

void ObjectOutput::adopt(const std::vector<Json>& receipts) {
    for (const Json& receipt : receipts)
        m_uploads->adopt(receipt);
}

void ObjectOutput::takeTurn() {
    if (!m_client.put(marker(), m_writer, true)) {
        m_catalog.forget();
        const std::optional<Object> found = m_catalog.file(marker());
        // Our own marker is there if the answer to a first attempt was lost.
        const std::string other = m_client.get(marker()).value_or("");
        const Liveness liveness = livenessOfWriter(other);
        const bool isOld = found && std::time(nullptr) - found->modifiedSeconds > patienceSeconds;
        if (other != m_writer && liveness != Liveness::Gone && !isOld)
            refuse("another process is writing {}; if it has died, delete s3://{}", m_destination.string(), marker());
        m_isTorn = other != m_writer;
        m_client.put(marker(), m_writer, false);
    }
    m_hasTurn = true;
}

std::vector<std::string> ObjectOutput::objectsReplaced(const std::vector<std::string>& paths,
                                                       const ReplacementRule& replace) {
    std::vector<std::string> old;
    const auto add = [&](const Location& entry) {
        if (m_catalog.file(entry.key()))
            old.push_back(entry.key());
        if (entry.isFolder())
            for (const Object& object : m_catalog.everythingIn(entry.key()))
                old.push_back(object.path);
    };
    if (m_destination.isFolder()) {
        std::vector<fs::path> files;
        for (const std::string& path : paths)
            files.emplace_back(path.substr(m_destination.key().size() + 1));
        for (const fs::path& name : replace(m_destination, files).withdrawn)
            add(m_destination / name.native());
    }
    if (m_catalog.file(m_destination.key()))
        old.push_back(m_destination.key());
    std::erase(old, marker());
    return old;
}

std::vector<std::vector<std::string>> ObjectOutput::inStages(const std::vector<std::string>& paths) const {
    std::map<int, std::vector<std::string>> byPrecedence;
    for (const std::string& path : paths)
        byPrecedence[m_options.precedenceOf ? m_options.precedenceOf(path.substr(path.rfind('/') + 1)) : 0].push_back(
            path);
    std::vector<std::vector<std::string>> stages;
    for (auto& [precedence, stage] : byPrecedence)
        stages.push_back(std::move(stage));
    return stages;
}

void ObjectOutput::removeAll(const std::vector<std::string>& paths) {
    const std::vector<std::vector<std::string>> stages = inStages(paths);
    for (const std::vector<std::string>& stage : stages | std::views::reverse)
        parallelFor(std::ssize(stage), [&](Index at, int) { m_client.remove(stage[at]); }, distantRequests);
}

void ObjectOutput::commit(const ReplacementRule& replace, bool) {
    const std::vector<std::string> paths = m_uploads->finish();
    const bool isOneFile = paths == std::vector{m_destination.key()};
    if (!isOneFile)
        takeTurn();
    m_catalog.forget();
    const bool holdsFiles = !m_destination.listIfReadable().empty();
    if (!replace && (holdsFiles || m_destination.isFile()))
        refuse("{} appeared while the output was being written", m_destination.string());
    if (isOneFile && holdsFiles)
        refuse("{} is a folder, and one file would replace it", m_destination.string());
    // One object takes the place of another in one step.
    if (isOneFile)
        return m_uploads->complete(paths.front());

    // All old files go first, because old and new shards of the same names would look whole together.
    if (replace) {
        const std::vector<std::string> old = objectsReplaced(paths, replace);
        const bool wasTorn = std::exchange(m_isTorn, true);
        removeAll(old);
        m_isTorn = wasTorn;
    }
    for (const std::vector<std::string>& stage : inStages(paths)) {
        m_completed.insert(m_completed.end(), stage.begin(), stage.end());
        parallelFor(std::ssize(stage), [&](Index at, int) { m_uploads->complete(stage[at]); }, distantRequests);
    }
    m_completed.clear();
    m_client.remove(marker());
    m_hasTurn = false;
    m_catalog.forget();
}

} // namespace shardscope::s3
