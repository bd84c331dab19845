#include "engine/service/distributed_writer.h"

#include "engine/conversion/distributed_write.h"
#include "engine/formats/registry.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/storage/staging.h"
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
    SHARDSCOPE_FIELDS(recipe, fingerprint, ranks, rankVariable)
};

/// A rank reports either its error, or a result for each model.
struct Report {
    std::vector<WriteResult> receipt;
    std::string error;
    SHARDSCOPE_FIELDS(receipt, error)
};

fs::path reportFile(const fs::path& folder, int rank) {
    return folder / fmt::format("{}.report", rank);
}

fs::path progressFile(const fs::path& folder, int rank) {
    return folder / fmt::format("{}.progress", rank);
}

/// Writes in place and closes. NFS shows that at once to the next reader, and a new name only after a minute.
void overwrite(const fs::path& path, std::string_view text) {
    FileHandle file = FileHandle::openToWrite(path);
    file.writeAt(0, text);
    file.close();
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
        path =
            fs::absolute(formatNamed(layout.format).isConsolidated() ? fs::path(path) : layout.location().localPath());
    };
    pin(source.path, opened);
    for (EditInput& input : source.inputs)
        if (opened.edits && opened.edits->inputs.contains(input.name))
            pin(input.path, *opened.edits->inputs.at(input.name));
    for (std::string& folder : source.otherFolders)
        folder = fs::absolute(folder);
    for (Attachment* attachment : {&source.rules, &source.names})
        if (!attachment->file.empty())
            attachment->file = fs::absolute(attachment->file);
    for (std::string* path : {&source.model, &source.base, conversion.reshape ? &conversion.reshape->like : nullptr})
        if (path && !path->empty())
            *path = fs::absolute(*path);
    return recipe;
}

/// Returns nothing before any rank has begun.
std::optional<Index> bytesWritten(const fs::path& folder, int ranks) {
    std::optional<Index> total;
    for (int rank = 0; rank < ranks; ++rank)
        if (const std::optional<Index> bytes = parseIndex(readFile(progressFile(folder, rank))))
            total = total.value_or(0) + *bytes;
    return total;
}

ExitStatus follow(ChildProcess& launcher, const fs::path& folder, int ranks, Index total, Task& task) {
    std::optional<Index> shown;
    for (;;) {
        if (const std::optional<ExitStatus> status = launcher.waitFor(progressInterval))
            return *status;
        if (const std::optional<Index> written = bytesWritten(folder, ranks)) {
            if (!shown)
                task.begin("Writing", total);
            task.advance(*written - std::exchange(shown, written).value_or(0));
        }
        task.checkCancelled();
    }
}

/// The results are indexed by model and by rank.
std::vector<std::vector<WriteResult>> collectResults(const fs::path& folder, int ranks, const ProcessOptions& launch,
                                                     ExitStatus status) {
    std::vector<std::vector<WriteResult>> results;
    std::vector<std::string> silent;
    for (int rank = 0; rank < ranks; ++rank) {
        const fs::path path = reportFile(folder, rank);
        // A rank that was killed has left nothing, or half a line.
        const std::string text = readFile(path);
        Report report = text.ends_with('\n') ? fromJson<Report>(parseJson(text, path.string())) : Report();
        if (!report.error.empty())
            fail("{}. Nothing was published", report.error);
        results.resize(std::max(results.size(), report.receipt.size()));
        for (std::size_t model = 0; model < report.receipt.size(); ++model)
            results[model].push_back(std::move(report.receipt[model]));
        if (report.receipt.empty())
            silent.push_back(std::to_string(rank));
    }
    if (status.succeeded() && silent.empty())
        return results;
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

std::vector<WriteResult> writeSpansOfRank(const WriteSpec& spec, int rank, const fs::path& folder) {
    std::chrono::steady_clock::time_point reported;
    Index finished = 0;
    Task task([&](const Progress& progress) {
        const auto now = std::chrono::steady_clock::now();
        if (progress.done == progress.total || now - reported >= progressInterval) {
            overwrite(progressFile(folder, rank), fmt::format("{:018}", finished + progress.done));
            reported = now;
        }
    });
    Task unreported;
    CheckpointCache checkpoints;
    Context context{unreported, checkpoints};
    const std::shared_ptr<const Plan> plan =
        planOf(spec.recipe, context.open(spec.recipe.conversion.source().unedited()), context);
    if (fingerprintOf(*plan, spec.recipe.conversion.source()) != spec.fingerprint)
        fail("the source, its rules or the program are not what they were when the conversion was planned");
    const WriteOptions write = spec.recipe.conversion.write();
    std::vector<WriteResult> results;
    for (const Plan* each : plan->withOthers()) {
        results.push_back(writeSpans(*each, spansOfRank(*each, rank, spec.ranks), folder / "output", write, task));
        finished += results.back().bytes;
    }
    return results;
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

ProcessOptions DistributedWriter::launchIn(const fs::path& folder) const {
    ProcessOptions launch{.arguments = m_srun, .ownSession = true};
    if (m_srun.empty()) {
        launch = mpirunFor({m_ranks, m_hosts, folder, silentHostSeconds});
        // More hosts bring more bandwidth; more ranks on one do not.
        launch.arguments.insert(launch.arguments.end(), {"--map-by", "node"});
    }
    launch.arguments.insert(launch.arguments.end(), {executablePath(), "write-rank", folder});
    launch.output = folder / "launcher.log";
    return launch;
}

void DistributedWriter::write(const Plan& plan, const PlanInputs& recipe, const fs::path& destination,
                              Task& task) const {
    Staging staging(destination);
    const fs::path folder = staging.scratch();
    fs::create_directories(folder);
    overwrite(folder / "order.json",
              toText(toJson(WriteSpec{pinned(recipe, plan.source()), fingerprintOf(plan, recipe.conversion.source()),
                                      m_ranks, m_srun.empty() ? "OMPI_COMM_WORLD_RANK" : "SLURM_PROCID"})));
    for (int rank = 0; rank < m_ranks; ++rank)
        for (const fs::path& path : {reportFile(folder, rank), progressFile(folder, rank)})
            overwrite(path, {});
    const std::vector<const Plan*> plans = plan.withOthers();
    for (const Plan* each : plans)
        createSharedFiles(*each, m_ranks, folder / "output");

    task.begin("Waiting for " + counted(m_ranks, "rank"));
    const ProcessOptions launch = launchIn(folder);
    ChildProcess launcher(launch);
    ExitStatus status;
    try {
        status = follow(launcher, folder, m_ranks, plan.totalBytes(), task);
    } catch (...) {
        // Unlike a kill, this lets it end its ranks and leave Slurm's queue.
        launcher.signal(SIGTERM);
        launcher.waitFor(30s);
        throw;
    }
    task.checkCancelled();
    const std::vector<std::vector<WriteResult>> results = collectResults(folder, m_ranks, launch, status);
    for (std::size_t model = 0; model < plans.size(); ++model)
        joinResults(*plans[model], results.at(model), folder / "output", m_options.sync, task);
    fs::rename(folder / "output", staging.output());
    commit(staging, plan, m_options);
}

void writeAsRank(const fs::path& folder) {
    const fs::path path = folder / "order.json";
    if (!fs::exists(path))
        refuse("{} cannot see {}", hostName(), folder.string());
    const auto spec = fromJson<WriteSpec>(readJson(path));
    const Index given = parseIndex(environmentValue(spec.rankVariable.c_str())).value_or(spec.ranks);
    if (given >= spec.ranks)
        refuse("{} names none of the {}", spec.rankVariable, counted(spec.ranks, "rank"));
    const auto rank = static_cast<int>(given);
    const auto send = [&](const Report& report) { overwrite(reportFile(folder, rank), toText(toJson(report)) + '\n'); };
    try {
        send({writeSpansOfRank(spec, rank, folder)});
    } catch (const std::exception& error) {
        send({.error = fmt::format("rank {} on {}: {}", rank, hostName(), error.what())});
        throw;
    }
}

} // namespace shardscope
