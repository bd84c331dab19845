// These tests cover all of the GPU back end that a CPU can run. tests/gpu/run checks the rest.

#include "app/worker/out_of_memory.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "engine/training/collectives/device_monitor.h"
#include "engine/training/collectives/device_plan.h"
#include "tests/fixtures/testing.h"
#include "tests/gpu/simulated_gpu.h"
#include "tests/kernels/pass_cases.h"

#include <sys/mman.h>

#include <future>
#include <numeric>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;
using namespace shardscope::training;
using namespace std::chrono_literals;

namespace {

using Values = std::vector<Index>;
using Function = NcclCall::Function;

Index total(std::span<const Index> counts) {
    return std::accumulate(counts.begin(), counts.end(), Index{0});
}

/// This is one rank's side of a collective.
struct Rank {
    CollectiveShape shape(CollectiveKind kind, int rank) const {
        return {kind, rank, std::ssize(buffer), counts, outputCounts};
    }

    Values counts;
    Values outputCounts;
    Values buffer;
    Values output;
};

using Ranks = std::vector<Rank>;

Ranks randomRanks(CollectiveKind kind, int size, bool even, std::minstd_rand& random) {
    Ranks ranks(size);
    const auto usual = static_cast<Index>(random() % 4);
    for (Rank& rank : ranks) {
        for (int peer = 0; peer < size; ++peer)
            rank.counts.push_back(even ? usual : static_cast<Index>(random() % 4));
        if (kind != CollectiveKind::AllToAll)
            rank.counts = ranks.front().counts;
        for (Index element = 0; element < total(rank.counts); ++element)
            rank.buffer.push_back(static_cast<Index>(random()));
    }
    for (int to = 0; to < size && kind == CollectiveKind::AllToAll; ++to) {
        for (const Rank& from : ranks)
            ranks[to].outputCounts.push_back(from.counts[to]);
        ranks[to].output.resize(total(ranks[to].outputCounts));
    }
    return ranks;
}

Values partOf(const Values& buffer, const Values& counts, int part) {
    const auto begin = buffer.begin() + total(std::span(counts).first(part));
    return {begin, begin + counts[part]};
}

/// The collective's definition gives this result for one rank.
Values wantedOf(CollectiveKind kind, const Ranks& ranks, int rank) {
    Values result;
    if (kind == CollectiveKind::AllGather || kind == CollectiveKind::AllToAll) {
        for (int from = 0; from < std::ssize(ranks); ++from)
            std::ranges::copy(
                partOf(ranks[from].buffer, ranks[from].counts, kind == CollectiveKind::AllGather ? from : rank),
                std::back_inserter(result));
        return result;
    }
    result.resize(ranks[rank].buffer.size());
    for (const Rank& from : ranks)
        std::ranges::transform(result, from.buffer, result.begin(), std::plus());
    return kind == CollectiveKind::AllReduce ? result : partOf(result, ranks[rank].counts, rank);
}

Values resultOf(CollectiveKind kind, const Rank& own, int rank) {
    if (kind == CollectiveKind::ReduceScatter)
        return partOf(own.buffer, own.counts, rank);
    return kind == CollectiveKind::AllToAll ? own.output : own.buffer;
}

using Calls = std::vector<std::vector<NcclCall>>;

void require(bool holds, const char* rule) {
    if (!holds)
        fail("{}", rule);
}

/// The collectives behave as nccl.h describes them. Every access is checked against the buffer's end.
void playCollective(Ranks& ranks, const Calls& calls, std::size_t at) {
    const Ranks before = ranks;
    const int size = static_cast<int>(ranks.size());
    const NcclCall& first = calls[0][at];
    const auto sent = [&](int rank, Index element) {
        return before[rank].buffer.at(calls[rank].at(at).from + element);
    };
    const auto sum = [&](Index element) {
        Index value = 0;
        for (int rank = 0; rank < size; ++rank)
            value += sent(rank, element);
        return value;
    };
    for (int rank = 0; rank < size; ++rank) {
        const auto [function, count, from, to, root] = calls[rank].at(at);
        require(function == first.function && count == first.count && root == first.peer, "the ranks' calls differ");
        const Index shift = function == Function::ReduceScatter ? 1 : function == Function::AllGather ? -1 : 0;
        require(to - from == shift * rank * count, "the buffers overlap, but not as NCCL allows in place");
        for (Index element = 0; element < (function == Function::AllGather ? size * count : count); ++element) {
            Index& received = ranks[rank].buffer.at(to + element);
            if (function == Function::AllGather)
                received = sent(static_cast<int>(element / count), element % count);
            else if (function == Function::Broadcast)
                received = sent(root, element);
            else if (function != Function::Reduce || rank == root)
                received = sum(function == Function::ReduceScatter ? rank * count + element : element);
        }
    }
}

void playSendsAndReceives(Ranks& ranks, const Calls& calls) {
    std::map<std::pair<int, int>, Values> wires;
    for (int rank = 0; rank < std::ssize(ranks); ++rank)
        for (const NcclCall& call : calls[rank])
            for (Index element = 0; call.function == Function::Send && element < call.count; ++element)
                wires[{rank, call.peer}].push_back(ranks[rank].buffer.at(call.from + element));
    for (int rank = 0; rank < std::ssize(ranks); ++rank)
        for (const NcclCall& call : calls[rank]) {
            if (call.function != Function::Recv)
                continue;
            const auto wire = wires.extract({call.peer, rank});
            require(wire && std::ssize(wire.mapped()) == call.count, "a receive has no send of its size");
            for (Index element = 0; element < call.count; ++element)
                ranks[rank].output.at(call.to + element) = wire.mapped()[element];
        }
    require(wires.empty(), "a send has no receive");
}

void forEachJob(const std::function<void(CollectiveKind, const Ranks&, bool even)>& check) {
    std::minstd_rand random(7);
    using enum CollectiveKind;
    for (const CollectiveKind kind : {AllReduce, ReduceScatter, AllGather, AllToAll})
        for (int round = 0; round < 200; ++round)
            check(kind, randomRanks(kind, 2 + round % 7, round % 3 == 0, random), round % 3 == 0);
}

/// This stand-in for a library records what its monitor does to it.
struct Watched {
    explicit Watched(DeviceMonitor::Seconds timeout, DeviceMonitor::Seconds grace = 1h)
        : monitor({[this] { require(!broken, "the link broke"); }, [this] { aborted = true; },
                   [this](const std::string& failure) { gaveUp.set_value(failure); }},
                  timeout, grace) {}

    void start(const char* name, bool finishes) {
        monitor.call(name, [&] { return [this, finishes] { return ++queries > 0 && finishes; }; });
    }

    std::atomic<bool> broken = false;
    std::atomic<bool> aborted = false;
    std::atomic<int> queries = 0;
    std::promise<std::string> gaveUp;
    DeviceMonitor monitor;
};

} // namespace

class TestWithoutGpu : public QObject {
    Q_OBJECT

private slots:
    void theThreadsOfAGridMatchTheScalarReference() {
        for (const PassCase& test : passCases({0, 1, 7, 8, 9, 31, 33, 255, 256, 257, 512, 775, 2309}))
            for (const unsigned warps : {1, 3}) {
                int byVectors = 0;
                int passes = 0;
                const auto runner = [&](auto& block, const auto& passOn) {
                    byVectors += runOnSimulatedGpu(warps, block, passOn) ? 1 : 0;
                    ++passes;
                };
                QCOMPARE(differenceFromScalar(test, runner), std::string());
                QCOMPARE(byVectors, test.misalignment == 0 ? passes : 0);
            }
    }

    void anyOneMisalignedBufferKeepsAPassFromVectors() {
        using namespace kernels;
        std::vector<std::byte> memory(8 * 2048);
        for (int odd = 0; odd < 6; ++odd) {
            const auto passOn = [odd](std::byte* base) -> Pass {
                const auto at = [&]<class T>(int buffer, T) {
                    return reinterpret_cast<T*>(base + buffer * 2048) + (buffer == odd ? 2 : 0);
                };
                const State state{at(0, 0.F), at(1, 0.F), at(2, 0.F), {at(3, short{}), FloatType::BF16}};
                return Update{.count = 256, .state = state, .mask = at(4, std::uint8_t{}), .accumulator = at(5, 0.F)};
            };
            QVERIFY(!runOnSimulatedGpu(1, memory, passOn));
        }
    }

    void threadsReachElementsBeyond32Bits() {
        constexpr Index count = (Index{1} << 32) + 256 + 5;
        constexpr unsigned threads = 8192 * 256;
        // Only the pages that are written take memory.
        const auto reserve = [](Index bytes) {
            return ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        };
        auto* values = static_cast<float*>(reserve(4 * count));
        auto* message = static_cast<std::uint8_t*>(reserve(kernels::messageBytes(count)));
        QVERIFY(values != MAP_FAILED && message != MAP_FAILED);
        ::madvise(values, 4 * count, MADV_NOHUGEPAGE);
        *reinterpret_cast<float*>(message) = 3;
        // These elements are the first thread's, in two full tiles and in the rest.
        const Index marked[] = {Index{1} << 31, Index{1} << 32, (Index{1} << 32) + 256};
        for (const Index element : marked)
            message[kernels::scaleBytes + element / 8] = 0x80;
        runSimulatedThread(0, threads, kernels::Decompress{count, message, nullptr, values});
        for (const Index element : marked)
            QCOMPARE(values[element], 3.0F);
        QCOMPARE(values[0], -3.0F);
        QCOMPARE(values[marked[1] + 1], -3.0F);
        ::munmap(values, 4 * count);
        ::munmap(message, kernels::messageBytes(count));
    }

    void ncclCallsMatchAcrossRanksAndGiveTheCollective() {
        forEachJob([](CollectiveKind kind, const Ranks& before, bool even) {
            Ranks ranks = before;
            Calls calls;
            for (int rank = 0; rank < std::ssize(ranks); ++rank)
                calls.push_back(ncclCallsOf(ranks[rank].shape(kind, rank)));
            if (kind == CollectiveKind::AllToAll)
                playSendsAndReceives(ranks, calls);
            for (std::size_t at = 0; kind != CollectiveKind::AllToAll && at < calls[0].size(); ++at)
                playCollective(ranks, calls, at);
            for (int rank = 0; rank < std::ssize(ranks); ++rank) {
                QCOMPARE(resultOf(kind, ranks[rank], rank), wantedOf(kind, before, rank));
                QCOMPARE(std::ranges::count(calls[rank], 0, &NcclCall::count), 0);
                if (kind != CollectiveKind::AllToAll)
                    QVERIFY(calls[rank].size() == calls[0].size() && (!even || calls[rank].size() <= 1));
            }
        });
    }

    void hostCopiesCarryAllThatTheCollectiveUses() {
        forEachJob([](CollectiveKind kind, const Ranks& onDevice, bool) {
            Ranks onHost = onDevice;
            for (int rank = 0; rank < std::ssize(onHost); ++rank) {
                const Range out = hostCopiesOf(onDevice[rank].shape(kind, rank)).out;
                std::fill_n(onHost[rank].buffer.begin(), out.begin, -1);
                std::fill(onHost[rank].buffer.begin() + out.end, onHost[rank].buffer.end(), -1);
            }
            for (int rank = 0; rank < std::ssize(onHost); ++rank) {
                const Values result = wantedOf(kind, onHost, rank);
                const Range back = hostCopiesOf(onDevice[rank].shape(kind, rank)).back;
                QCOMPARE(back.size(), std::ssize(result));
                Rank after = onDevice[rank];
                std::ranges::copy(result, (kind == CollectiveKind::AllToAll ? after.output : after.buffer).begin() +
                                              back.begin);
                QCOMPARE(resultOf(kind, after, rank), wantedOf(kind, onDevice, rank));
            }
        });
    }

    void finishedCollectivesNeverTimeOut() {
        Watched watched(0.5s);
        watched.monitor.call("all_reduce", [] { return nullptr; });
        watched.start("all_gather", true);
        QTRY_COMPARE(watched.queries.load(), 1);
        QTest::qWait(700);
        QCOMPARE(errorOf([&] { watched.monitor.check(); }), std::string());
        QVERIFY(!watched.aborted);
    }

    void aCollectiveThatHangsIsAbortedAndNamed() {
        Watched watched(1s);
        watched.start("all_gather", true);
        watched.start("reduce_scatter", false);
        watched.start("all_to_all", false);
        QTRY_VERIFY_WITH_TIMEOUT(watched.aborted, 60'000);
        VERIFY_CONTAINS(errorOf([&] { watched.monitor.check(); }), "reduce_scatter did not finish in 1 s");
        VERIFY_CONTAINS(errorOf([&] { watched.monitor.call("later", []() -> std::nullptr_t { fail("it ran"); }); }),
                        "reduce_scatter");
    }

    void anAsynchronousErrorAbortsAndEndsAThreadThatNeverLooks() {
        Watched watched(1h, 0s);
        watched.broken = true;
        QCOMPARE(watched.gaveUp.get_future().get(), std::string("the link broke"));
        QVERIFY(watched.aborted);
    }

    void aCallThatHangsIsNotAbortedFromAnotherThread() {
        Watched watched(0.1s, 0s);
        std::string failure;
        watched.monitor.call("NCCL's start", [&] {
            failure = watched.gaveUp.get_future().get();
            return nullptr;
        });
        VERIFY_CONTAINS(failure, "NCCL's start did not finish");
        QVERIFY(!watched.aborted);
    }

    void runningOutOfMemorySuggestsWhatTheConfigAllows() {
        RunConfig config{.ranks = 4, .batch = {.micro = 8}, .zero = {.stage = 1}};
        const auto explained = [&](const char* phase) {
            return explainOutOfMemory("CUDA out of memory. Tried to allocate 2.00 GiB.\nframe #0", config, phase, 7);
        };
        QCOMPARE(
            explained("backward"),
            std::string("out of GPU memory in phase backward at step 7. Try a smaller "
                        "train_micro_batch_size_per_gpu, or activation_checkpointing, or ZeRO stage 2, which divides "
                        "the gradients among the ranks. (CUDA out of memory. Tried to allocate 2.00 GiB.)"));
        config.optimizer.kind = OptimizerKind::OneBitAdam;
        VERIFY_CONTAINS(explained("step"), "Try more ranks.");
        config = {};
        VERIFY_CONTAINS(explained("start"), "Try ZeRO stage 1 on several ranks");
        VERIFY_CONTAINS(explainOutOfMemory("std::bad_alloc", config, "save", 7), "out of host memory in phase save");
        QCOMPARE(explainOutOfMemory("training diverged", config, "step", 7), std::string("training diverged"));
    }

    void theWorkerStartsWithLibTorchsNcclAndSaysWhyItHasNoGpu() {
        const Scratch toolkit;
        replaceFile(toolkit / "libnccl.so.2", "another NCCL, which would not load");
        const char* path = std::getenv("LD_LIBRARY_PATH");
        const CapturedOutput output = runAndCapture(
            {.arguments = {programPath().parent_path() / "shardscope-worker", "--devices"},
             .environment = {{"CUDA_VISIBLE_DEVICES", ""},
                             {"LD_LIBRARY_PATH", toolkit.path().string() + (path ? std::string(":") + path : "")}}},
            120s);
        QVERIFY2(output.status && output.status->succeeded(), output.text.c_str());
        const Json report = parseJson(output.text, "the report");
        QVERIFY(report["gpus"].array().empty());
        // The first two come only once libtorch has taken up its CUDA library.
        const std::string problem = report["problem"].string();
        QVERIFY2(problem == "no NVIDIA driver is installed" || problem.ends_with("leaves no GPU") ||
                     problem.starts_with("shardscope-worker was built without CUDA"),
                 problem.c_str());
    }
};

TEST_CLASS(TestWithoutGpu)
#include "test_without_gpu.moc"
