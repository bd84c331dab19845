// This program checks what only the inside of a rank shows, under mpirun, for tests/gpu/run. BACKEND is nccl or mpi.
//
//   gpu_engine BACKEND collectives   compares every collective on the GPU with the same one on the host
//   gpu_engine BACKEND waits         prints how often libtorch made the host wait in one step of each optimizer
//   gpu_engine BACKEND stall         rank 1 never comes to a collective; rank 0 has to fail

#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/engine.h"

#include <ATen/ops/arange.h>
#include <c10/cuda/CUDAFunctions.h>

#include <numeric>
#include <thread>

using namespace shardscope;
using namespace shardscope::training;

namespace {

/// The values are small integers, whose sums are exact in every type.
Collective example(const Communicator& group, CollectiveKind kind, bool even, at::TensorOptions options) {
    const auto countOf = [&](Index from, Index to) {
        return even ? 70'000 : (to + (kind == CollectiveKind::AllToAll ? 2 * from : 0)) % 3 * 33'333;
    };
    Collective collective{kind};
    for (int peer = 0; peer < group.size(); ++peer) {
        collective.counts.push_back(countOf(group.rank(), peer));
        collective.outputCounts.push_back(countOf(peer, group.rank()));
    }
    const auto filled = [&](const std::vector<Index>& counts) {
        const Index elements = std::accumulate(counts.begin(), counts.end(), Index{0});
        const at::Tensor steps = at::arange(elements + 1, options.dtype(at::kLong));
        return steps.mul(group.rank() + 1).remainder(29).to(options).narrow(0, 1, elements);
    };
    collective.buffer = filled(collective.counts);
    collective.output = filled(collective.outputCounts);
    return collective;
}

at::Tensor resultOf(const Collective& collective, int rank) {
    if (collective.kind == CollectiveKind::ReduceScatter)
        return collective.buffer.split_with_sizes(collective.counts)[rank];
    return collective.kind == CollectiveKind::AllToAll ? collective.output : collective.buffer;
}

void compareCollectives(const Communicator& group, at::Device device) {
    using enum CollectiveKind;
    for (const CollectiveKind kind : {AllReduce, ReduceScatter, AllGather, AllToAll})
        for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kByte})
            for (const bool even : {true, false}) {
                const Collective wanted = example(group, kind, even, type);
                group.run(wanted, Purpose::Other);
                const Collective early = example(group, kind, even, at::TensorOptions(device).dtype(type));
                Pending overlapped = group.start(early, Purpose::Other);
                const Collective late = example(group, kind, even, at::TensorOptions(device).dtype(type));
                group.run(late, Purpose::Other);
                overlapped.wait();
                for (const Collective* got : {&early, &late})
                    if (!resultOf(*got, group.rank()).cpu().equal(resultOf(wanted, group.rank())))
                        fail("{} of {} differs among {} ranks", nameOf(kind), c10::toString(type), group.size());
            }
}

struct WaitCounter final : c10::WarningHandler {
    void process(const c10::Warning& warning) override {
        waits += warning.msg().find("synchronizing CUDA operation") != std::string::npos ? 1 : 0;
    }
    int waits = 0;
};

void countWaits(const Cluster& cluster, RunConfig config) {
    using enum OptimizerKind;
    config.precision = config.gradientPrecision = Precision::Bf16;
    config.gradientClipping = 1;
    for (const auto& [kind, stage] :
         {std::pair(AdamW, 2), {Lamb, 3}, {OneBitAdam, 1}, {OneBitLamb, 0}, {ZeroOneAdam, 0}}) {
        config.optimizer = {
            .kind = kind, .learningRate = 1e-3, .weightDecay = 0.1, .freezeStep = 3, .varFreezeStep = 2};
        config.zero.stage = stage;
        const at::Tensor weights = at::arange(1000, at::kFloat).sin().requires_grad_();
        Engine engine(ModelParts{{{"weights", weights}}}, config, cluster);
        WaitCounter counter;
        for (int step = 1; step <= 6; ++step) {
            // The handler is this thread's; the backward pass hands its warnings over when it ends.
            const c10::WarningUtils::WarningHandlerGuard counting(&counter);
            c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
            counter.waits = 0;
            engine.accumulate([&] { return weights.add(step + cluster.world().rank()).cos().sum(); });
            engine.step();
            c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
        }
        if (cluster.world().rank() == 0)
            fmt::print("{} {}\n", nameOf(kind), counter.waits);
    }
}

void stall(const Cluster& cluster) {
    const Communicator& world = cluster.world();
    const at::Tensor values = at::arange(8, at::TensorOptions(cluster.device()).dtype(at::kFloat));
    world.sum(values); // the first one connects the ranks
    if (world.rank() != 0)
        std::this_thread::sleep_for(std::chrono::minutes(2));
    world.sum(values);
    const auto last = values[7].item<float>();
    world.settle();
    fmt::print("went on with {}\n", last);
}

} // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    try {
        RunConfig config;
        config.device = DeviceChoice::Cuda;
        config.backend = enumFromName<CommBackend>(words.at(0));
        if (words.at(1) == "stall")
            config.timeoutSeconds = 10;
        const Cluster cluster(config);
        if (words[1] == "stall") {
            stall(cluster);
        } else if (words[1] == "waits") {
            countWaits(cluster, config);
        } else {
            compareCollectives(cluster.world(), cluster.device());
            compareCollectives(cluster.world().split(cluster.world().rank() % 2), cluster.device());
        }
    } catch (const std::exception& error) {
        fmt::print(stderr, "{}\n", error.what());
        abortMpi(1);
    }
}
