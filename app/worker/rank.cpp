#include "app/worker/rank.h"

#include "app/worker/out_of_memory.h"
#include "app/worker/training_run.h"
#include "engine/support/text.h"
#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/state/device.h"

namespace shardscope::training {
namespace {

volatile std::sig_atomic_t stopSignal = 0;

/// Leaves out libtorch's C++ backtrace.
std::string messageOf(const std::exception& error) {
    const auto* torchError = dynamic_cast<const c10::Error*>(&error);
    return torchError != nullptr ? torchError->what_without_backtrace() : printable(error.what());
}

void takePart(const RunFolder& folder, const MakeWorkload& make) {
    const Attempt attempt = folder.lastAttempt();
    RunConfig config = configOf(attempt);
    const Cluster cluster(config);
    requireRepeatableKernels(cluster.device(), config.model.family != ModelFamily::External);
    const Communicator& world = cluster.world();
    if (world.size() != attempt.ranks)
        refuse("the run needs {}, and {} were started", counted(attempt.ranks, "rank"), world.size());
    RankReporter reporter(folder, attempt.number, world.rank());
    world.traffic().observer = [&](std::string_view name) {
        name.empty() ? reporter.endCollective() : reporter.beginCollective(name);
    };
    // The run lives outside the try block, because unwinding it would wait for ranks and disks that may never answer.
    Workload workload;
    std::optional<TrainingRun> run;
    try {
        workload = make(config, attempt, cluster, reporter);
        run.emplace(folder, attempt, config, cluster, reporter, *workload.model, *workload.data);
        reporter.record(run->run(stopSignal));
    } catch (const std::exception& error) {
        const auto [phase, step] = run ? run->position() : std::pair<std::string, Index>("start", attempt.resumeStep);
        const std::string message = explainOutOfMemory(messageOf(error), config, phase, step);
        fmt::print(stderr, "shardscope-worker, rank {}: {}\n", world.rank(), message);
        reporter.record(EndEvent{run ? run->stepsDone() : attempt.resumeStep, RunState::Failed, message});
        abortMpi(1);
    }
}

} // namespace

void runRank(const RunFolder& folder, const MakeWorkload& make) try {
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1})
        std::signal(signal, [](int) { stopSignal = 1; });
    takePart(folder, make);
} catch (const std::exception& error) {
    fmt::print(stderr, "shardscope-worker: {}\n", messageOf(error));
    abortMpi(2);
}

} // namespace shardscope::training
