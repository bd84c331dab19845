// This program is one training rank: `mpirun shardscope-worker RUN_FOLDER`.

#include "app/worker/build_facts.h"
#include "app/worker/out_of_memory.h"
#include "app/worker/training_run.h"
#include "engine/support/text.h"
#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/state/cuda_backend.h"
#include "engine/training/state/device.h"

#include <dlfcn.h>
#include <link.h>

using namespace shardscope;
using namespace shardscope::training;

namespace {

volatile std::sig_atomic_t stopSignal = 0;

/// Leaves out libtorch's C++ backtrace.
std::string messageOf(const std::exception& error) {
    const auto* torchError = dynamic_cast<const c10::Error*>(&error);
    return torchError != nullptr ? torchError->what_without_backtrace() : printable(error.what());
}

fs::path loadedLibTorch() {
    link_map* library = nullptr;
    ::dlinfo(::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), RTLD_DI_LINKMAP, static_cast<void*>(&library));
    return fs::path(library->l_name).parent_path().parent_path();
}

void runRank(const RunFolder& folder) {
    const Attempt attempt = folder.lastAttempt();
    const RunConfig config = configOf(attempt);
    const Cluster cluster(config);
    requireRepeatableKernels(cluster.device());
    const Communicator& world = cluster.world();
    if (world.size() != attempt.ranks)
        refuse("the run needs {}, and {} were started", counted(attempt.ranks, "rank"), world.size());
    RankReporter reporter(folder, attempt.number, world.rank());
    world.traffic().observer = [&](std::string_view name) {
        name.empty() ? reporter.endCollective() : reporter.beginCollective(name);
    };
    // The run lives outside the try block, because unwinding it would wait for ranks and disks that may never answer.
    std::optional<TrainingRun> run;
    try {
        run.emplace(folder, attempt, config, cluster, reporter);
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

int main(int argc, char** argv) {
    const std::string_view argument = argc == 2 ? argv[1] : "";
    try {
        if (argument == "--devices") {
            fmt::print("{}\n", toText(toJson(cuda::report())));
            return 0;
        }
        if (argument == "--version" || argument == "--libtorch") {
            const std::string torch = loadedLibTorch();
            fmt::print("{}", argument == "--version" ? describeWorker("in " + torch) : torch + '\n');
            return 0;
        }
        if (argument.empty() || argument.starts_with('-')) {
            fmt::print(argument == "--help" ? stdout : stderr, "{}", workerUsage);
            return argument == "--help" ? 0 : 2;
        }
        for (const int signal : {SIGTERM, SIGINT, SIGUSR1})
            std::signal(signal, [](int) { stopSignal = 1; });
        runRank(RunFolder(argument));
        return 0;
    } catch (const std::exception& error) {
        fmt::print(stderr, "shardscope-worker: {}\n", messageOf(error));
        abortMpi(2);
    }
}
