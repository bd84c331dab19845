#include "engine/service/distributed_writer.h"

#include "engine/conversion/distributed_write.h"
#include "engine/formats/registry.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <csignal>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

constexpr int mostRanks = 4096;
constexpr double silentHostSeconds = 120;
constexpr auto progressInterval = 500ms;

struct WriteSpec {
    PlanInputs recipe;
    std::string fingerprint;
    int ranks = 1;
    /// The launcher tells a process its rank in this environment variable.
    std::string rankVariable;
    /// With this, a rank joins the output.
    Json ticket;
    SHARDSCOPE_FIELDS(recipe, fingerprint, ranks, rankVariable, ticket)
};

/// A rank reports either its error, or a result for each model.
struct Report {
    std::vector<WriteResult> receipt;
    Json uploads;
    std::string error;
    SHARDSCOPE_FIELDS(receipt, uploads, error)
};

/// The processes talk through small files in the output's scratch folder.
class Notes {
public:
    explicit Notes(Location folder) : m_folder(std::move(folder)), m_store(sharedStoreOf(m_folder)) {}

    void post(const std::string& name, std::string_view text) const { m_store.post(m_folder / name, text); }
    std::string collect(const std::string& name) const { return m_store.collect(m_folder / name); }
    SharedStore& store() const { return m_store; }

    /// Collects the note of one kind from every rank.
    std::vector<std::string> collectAll(std::string (*nameOf)(int), int ranks) const {
        std::vector<std::string> texts(ranks);
        parallelFor(ranks, [&](Index rank, int) { texts[rank] = collect(nameOf(static_cast<int>(rank))); }, atOnce);
        return texts;
    }

    static constexpr int atOnce = 16;

private:
    Location m_folder;
    SharedStore& m_store;
};

constexpr const char* orderNote = "order.json";

std::string reportNote(int rank) {
    return fmt::format("{}.report", rank);
}

std::string progressNote(int rank) {
    return fmt::format("{}.progress", rank);
}

std::string fingerprintOf(const Plan& plan, const CheckpointRef& source) {
    std::string plans;
    for (const Plan* each : plan.withOthers())
        plans += fmt::format(" {:08x}", fingerprintOf(*each));
    return fmt::format("{}{}\n{}\n{}\n{}", programVersion(), plans, validUtf8(plan.source().rules),
                       validUtf8(source.names.read()), toText(plan.source().history));
}

/// The ranks start later and elsewhere, when `latest` may have moved on and relative paths mean other files.
PlanInputs pinned(PlanInputs recipe, const Layout& opened) {
    Conversion& conversion = recipe.conversion;
    CheckpointRef& source = conversion.merge ? conversion.merge->source : conversion.reshape->source;
    // A model's folder has only one model, and more files than its location shows.
    const auto pin = [](std::string& path, const Layout& layout) {
        path = absolutePath(formatNamed(layout.format).isConsolidated() ? path : layout.location().string());
    };
    pin(source.path, opened);
    for (EditInput& input : source.inputs)
        if (opened.edits && opened.edits->inputs.contains(input.name))
            pin(input.path, *opened.edits->inputs.at(input.name));
    for (std::string& folder : source.otherFolders)
        folder = absolutePath(folder);
    for (Attachment* attachment : {&source.rules, &source.names})
        if (!attachment->file.empty())
            attachment->file = absolutePath(attachment->file);
    for (std::string* path : {&source.model, &source.base, conversion.reshape ? &conversion.reshape->like : nullptr})
        if (path && !path->empty())
            *path = absolutePath(*path);
    return recipe;
}

/// Returns nothing before any rank has begun.
std::optional<Index> bytesWritten(const Notes& notes, int ranks) {
    std::optional<Index> total;
    for (const std::string& text : notes.collectAll(progressNote, ranks))
        if (const std::optional<Index> bytes = parseIndex(text))
            total = total.value_or(0) + *bytes;
    return total;
}

ExitStatus follow(ChildProcess& launcher, const Notes& notes, int ranks, Index total, Task& task) {
    std::optional<Index> shown;
    for (;;) {
        if (const std::optional<ExitStatus> status = launcher.waitFor(progressInterval))
            return *status;
        if (const std::optional<Index> written = bytesWritten(notes, ranks)) {
            if (!shown)
                task.begin("Writing", total);
            task.advance(*written - std::exchange(shown, written).value_or(0));
        }
        task.checkCancelled();
    }
}

std::vector<Report> collectReports(const Notes& notes, int ranks, const ProcessOptions& launch, ExitStatus status) {
    std::vector<Report> reports;
    std::vector<std::string> silent;
    for (const std::string& text : notes.collectAll(reportNote, ranks)) {
        // A rank that was killed has left nothing, or half a line.
        Report report = text.ends_with('\n') ? fromJson<Report>(parseJson(text, "a rank's report")) : Report();
        if (!report.error.empty())
            fail("{}. Nothing was published", report.error);
        if (report.receipt.empty())
            silent.push_back(std::to_string(reports.size()));
        reports.push_back(std::move(report));
    }
    if (status.succeeded() && silent.empty())
        return reports;
    constexpr std::size_t mostShown = 2000;
    const std::string output = readFile(launch.output);
    failWithList(
        fmt::format("{} {}, and nothing was published.{} Every host must see the source, the destination and {} "
                    "under the same paths.",
                    fs::path(launch.arguments.front()).filename().string(), status.description(),
                    silent.empty() ? "" : fmt::format(" Ranks that did not finish: {}.", joinFirst(silent)),
                    executablePath().string()),
        split(trimmed(output.substr(output.size() - std::min(output.size(), mostShown))), '\n'));
}

Report writeSpansOfRank(const WriteSpec& spec, int rank, const Notes& notes) {
    std::chrono::steady_clock::time_point reported;
    Index finished = 0;
    Task task([&](const Progress& progress) {
        const auto now = std::chrono::steady_clock::now();
        if (progress.done == progress.total || now - reported >= progressInterval) {
            notes.post(progressNote(rank), fmt::format("{:018}", finished + progress.done));
            reported = now;
        }
    });
    ProcessBudget budget(spec.recipe.conversion.write());
    Task unreported;
    CheckpointCache checkpoints;
    Context context{unreported, checkpoints};
    const std::shared_ptr<const Plan> plan =
        planOf(spec.recipe, context.open(spec.recipe.conversion.source().unedited()), context);
    if (fingerprintOf(*plan, spec.recipe.conversion.source()) != spec.fingerprint)
        fail("the source, its rules or the program are not what they were when the conversion was planned");
    const WriteOptions write = budget.forBuffers(*plan, spec.recipe.conversion.destination());
    const auto share =
        notes.store().joinOutput(spec.ticket, outputOptionsOf(*plan, spec.recipe.conversion.destination(), write));
    std::vector<WriteResult> results;
    for (const Plan* each : plan->withOthers()) {
        results.push_back(
            writeSpans(*each, spansOfRank(*each, notes.store(), rank, spec.ranks), share->location(), write, task));
        finished += results.back().bytes;
    }
    return {std::move(results), share->receipt()};
}

} // namespace

DistributedWriter::DistributedWriter(const WriteOptions& write) : m_options(write) {
    if (write.slurm && !write.hostfile.empty())
        refuse("give --hostfile or --slurm, not both");
    if (!write.hostfile.empty())
        m_hosts = readHostfile(write.hostfile);
    m_ranks = write.ranks.value_or(write.slurm ? write.slurm->nodes : std::max(1, static_cast<int>(m_hosts.size())));
    if (m_ranks < 1 || m_ranks > mostRanks)
        refuse("1 to {} ranks can share the writing, not {}", formatCount(mostRanks), m_ranks);
    if (write.slurm)
        m_srun = srunFor(*write.slurm, m_ranks);
    if (!alone() && !(write.slurm ? findProgram("srun") : findMpirun()))
        refuse("{} starts the ranks, and is not on PATH on {}", write.slurm ? "Slurm's srun" : "Open MPI's mpirun",
               hostName());
}

ProcessOptions DistributedWriter::launchIn(const Location& notes, const fs::path& folder) const {
    ProcessOptions launch{.arguments = m_srun, .ownSession = true};
    if (m_srun.empty()) {
        launch = mpirunFor({m_ranks, m_hosts, folder, silentHostSeconds});
        // More hosts bring more bandwidth; more ranks on one do not.
        launch.arguments.insert(launch.arguments.end(), {"--map-by", "node"});
    }
    launch.arguments.insert(launch.arguments.end(), {executablePath(), "write-rank", notes.string()});
    launch.output = folder / "launcher.log";
    return launch;
}

void DistributedWriter::write(const Plan& plan, const PlanInputs& recipe, const Location& destination,
                              Task& task) const {
    SharedStore& store = sharedStoreOf(destination);
    const auto output = store.beginSharedOutput(destination, outputOptionsOf(plan, destination, m_options));
    const std::vector<const Plan*> plans = plan.withOthers();
    std::vector<SharedFile> files;
    for (const Plan* each : plans)
        std::ranges::move(sharedFilesOf(*each, store, m_ranks, output->location()), std::back_inserter(files));
    const WriteSpec spec{pinned(recipe, plan.source()), fingerprintOf(plan, recipe.conversion.source()), m_ranks,
                         m_srun.empty() ? "OMPI_COMM_WORLD_RANK" : "SLURM_PROCID", output->share(files)};
    const Notes notes(output->scratch());
    notes.post(orderNote, toText(toJson(spec)));
    const auto prepare = [&](Index rank, int) {
        for (const auto nameOf : {reportNote, progressNote})
            notes.post(nameOf(static_cast<int>(rank)), {});
    };
    parallelFor(m_ranks, prepare, Notes::atOnce);

    task.begin("Waiting for " + counted(m_ranks, "rank"));
    const TemporaryFolder launcherFiles;
    const ProcessOptions launch = launchIn(output->scratch(), launcherFiles.path());
    ChildProcess launcher(launch);
    ExitStatus status;
    try {
        status = follow(launcher, notes, m_ranks, plan.totalBytes(), task);
    } catch (...) {
        // Unlike a kill, this lets it end its ranks and leave Slurm's queue.
        launcher.signal(SIGTERM);
        launcher.waitFor(30s);
        throw;
    }
    task.checkCancelled();
    std::vector<Report> reports = collectReports(notes, m_ranks, launch, status);
    std::vector<Json> receipts;
    for (Report& report : reports)
        receipts.push_back(std::move(report.uploads));
    output->adopt(receipts);
    for (std::size_t model = 0; model < plans.size(); ++model) {
        std::vector<WriteResult> results;
        for (Report& report : reports)
            results.push_back(std::move(report.receipt.at(model)));
        joinResults(*plans[model], results, output->location(), m_options.sync, task);
    }
    commit(*output, plan, m_options);
}

void writeAsRank(const Location& folder) {
    const Notes notes(folder);
    std::string order;
    try {
        order = notes.collect(orderNote);
    } catch (const Error&) {
        refuse("{} cannot see {}", hostName(), folder.string());
    }
    const auto spec = fromJson<WriteSpec>(parseJson(order, orderNote));
    const Index given = parseIndex(environmentValue(spec.rankVariable.c_str())).value_or(spec.ranks);
    if (given >= spec.ranks)
        refuse("{} names none of the {}", spec.rankVariable, counted(spec.ranks, "rank"));
    const auto rank = static_cast<int>(given);
    const auto send = [&](const Report& report) { notes.post(reportNote(rank), toText(toJson(report)) + '\n'); };
    try {
        send(writeSpansOfRank(spec, rank, notes));
    } catch (const std::exception& error) {
        send({.error = fmt::format("rank {} on {}: {}", rank, hostName(), error.what())});
        throw;
    }
}

} // namespace shardscope
