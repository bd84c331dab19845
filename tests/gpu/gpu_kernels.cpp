// This program runs the CUDA kernels by themselves, for tests/gpu/run.
//
//   gpu_kernels compare COUNT...   against the scalar reference: ragged, misaligned and non-finite
//   gpu_kernels bounds COUNT...    with an exact allocation for each buffer, for compute-sanitizer to judge
//   gpu_kernels large COUNT        the same on more than COUNT elements; exits with 77 if they do not fit
//   gpu_kernels time COUNT         prints "name bytes seconds" for a copy and for each kernel

#include "kernels/float16.h"
#include "kernels/optimizer_cuda.h"
#include "tests/kernels/pass_cases.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>

using namespace shardscope;
using namespace shardscope::kernels;

namespace {

using Bytes = std::vector<std::byte>;
using Memory = std::shared_ptr<std::byte>;

void check(cudaError_t status) {
    if (status != cudaSuccess)
        throw std::runtime_error(cudaGetErrorString(status));
}

Memory deviceZeros(std::size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    check(cudaMemset(memory, 0, bytes));
    return {static_cast<std::byte*>(memory), cudaFree};
}

void transfer(void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

struct Gpu {
    void run(const Pass& pass) const {
        check(runCuda(pass, reinterpret_cast<CudaWorkspace*>(workspace.get()), nullptr));
    }
    Memory workspace = deviceZeros(sizeof(CudaWorkspace));
};

void compare(const Gpu& gpu, const std::vector<std::int64_t>& counts) {
    const auto runOnce = [&](Bytes block, const auto& passOn) {
        const Memory memory = deviceZeros(block.size());
        transfer(memory.get(), block.data(), block.size());
        gpu.run(passOn(memory.get()));
        transfer(block.data(), memory.get(), block.size());
        return block;
    };
    const auto runner = [&](Bytes& block, const auto& passOn) {
        Bytes result = runOnce(block, passOn);
        if (result != runOnce(block, passOn))
            throw std::runtime_error("two runs of one pass differ");
        block = std::move(result);
    };
    for (const testing::PassCase& test : testing::passCases(counts))
        if (const std::string difference = testing::differenceFromScalar(test, runner); !difference.empty())
            throw std::runtime_error(difference);
}

// Long buffers repeat one period, so that the reference has to run on only that. It is whole bytes of signs, but
// divides no tile and no power of two: an index that wraps meets other values.
constexpr std::int64_t period = 8 * 4099;
constexpr int ranks = 4;

/// The error shares the master's memory, as no pass here uses both.
enum Buffer { Master, ExpAvg, ExpAvgSq, Gradient, Weights, Mask, FirstMessage, Buffers = FirstMessage + ranks };

std::size_t periodBytes(int buffer) {
    return buffer >= FirstMessage ? period / 8 : buffer == Mask ? period : buffer >= Gradient ? 2 * period : 4 * period;
}

/// The buffers of some periods lie in one block, which starts with two sums and the squares to compress by.
struct Layout {
    std::int64_t periods = 0;

    std::int64_t count() const { return periods * period; }
    std::size_t bytes() const { return start(Buffers); }
    std::size_t valuesOf(int buffer) const { return start(buffer) + (buffer >= FirstMessage ? scaleBytes : 0); }

    std::size_t start(int buffer) const {
        return buffer == 0 ? 256 : start(buffer - 1) + (periods * periodBytes(buffer - 1) / 256 + 2) * 256;
    }
};

struct NamedPass {
    const char* name;
    /// This counts the bytes that are read and those that are written.
    double bytesPerElement;
    Pass pass;
};

std::vector<NamedPass> passesOn(std::int64_t count, std::byte* head, const std::function<std::byte*(int)>& start) {
    const auto floats = [&](int buffer) { return reinterpret_cast<float*>(start(buffer)); };
    const auto bytes = [&](int buffer) { return reinterpret_cast<std::uint8_t*>(start(buffer)); };
    auto* sums = reinterpret_cast<double*>(head);
    const Numbers gradient{bytes(Gradient), FloatType::BF16};
    const State state{floats(Master), floats(ExpAvg), floats(ExpAvgSq), {bytes(Weights), FloatType::BF16}};
    const Rates rates{0.9F, 0.1F, 0.99F, 0.01F, 1e-8F, 0};
    std::uint8_t* message = bytes(FirstMessage);
    return {{"norm", 2, SumSquares{count, gradient, sums}},
            {"adamw", 28, AdamStep{count, gradient, 0.5F, state, rates, 0.999F, 0.01F, 0.4F}},
            {"lamb_moments", 22, LambMoments{count, gradient, 0.5F, state, rates, sums}},
            {"lamb_update", 18, Update{count, state, rates, 0.01F}},
            {"masked_update", 19.125, Update{count, state, rates, 0.01F, nullptr, message, bytes(Mask)}},
            {"compensate", 12, Compensate{count, floats(ExpAvg), 1, {}, 0, floats(Master), sums}},
            {"compensate_gradient", 14, Compensate{count, floats(ExpAvg), 0.9F, gradient, 0.1F, floats(Master), sums}},
            {"compress", 8, Compress{count, floats(Master), sums + 2, 1, message, sums}},
            {"average", 8 + ranks / 8.0,
             Average{count, message, bytes(FirstMessage + 1) - message, ranks, floats(Master), sums}},
            {"decompress", 4.125, Decompress{count, message, nullptr, floats(Master)}}};
}

std::vector<NamedPass> passesOn(Layout layout, std::byte* base) {
    return passesOn(layout.count(), base, [&](int buffer) { return base + layout.start(buffer); });
}

void runToTheBounds(const Gpu& gpu, std::int64_t count, int misalignment) {
    const auto width = [](int buffer) { return periodBytes(buffer) / period; };
    const Memory head = deviceZeros(3 * sizeof(double));
    const Memory messages = deviceZeros(ranks * messageBytes(count));
    std::vector<Memory> buffers;
    for (int buffer = 0; buffer < FirstMessage; ++buffer)
        buffers.push_back(deviceZeros((misalignment + count) * width(buffer)));
    const auto start = [&](int buffer) {
        return buffer < FirstMessage ? buffers[buffer].get() + misalignment * width(buffer)
                                     : messages.get() + (buffer - FirstMessage) * messageBytes(count);
    };
    for (const NamedPass& named : passesOn(count, head.get(), start))
        gpu.run(named.pass);
    check(cudaDeviceSynchronize());
}

Bytes onePeriod() {
    const Layout layout{1};
    Bytes block(layout.bytes());
    const auto put = [&](std::size_t at, auto value) { std::memcpy(&block[at], &value, sizeof value); };
    std::minstd_rand random(1);
    std::uniform_real_distribution<float> uniform(-2, 2);
    put(2 * sizeof(double), 0.7);
    for (std::int64_t at = 0; at < period; ++at) {
        put(layout.start(Master) + 4 * at, uniform(random));
        put(layout.start(ExpAvg) + 4 * at, uniform(random));
        put(layout.start(ExpAvgSq) + 4 * at, 2.5F + uniform(random));
        put(layout.start(Gradient) + 2 * at, toBfloat16(uniform(random)));
        put(layout.start(Mask) + at, random() % 4 != 0);
    }
    for (int message = FirstMessage; message < Buffers; ++message) {
        put(layout.start(message), 0.1F * static_cast<float>(message));
        for (std::int64_t at = 0; at < period / 8; ++at)
            put(layout.valuesOf(message) + at, static_cast<std::uint8_t>(random()));
    }
    return block;
}

void repeatInto(std::byte* memory, Layout layout, const Bytes& one) {
    transfer(memory, one.data(), layout.start(0));
    for (int buffer = 0; buffer < Buffers; ++buffer) {
        const std::size_t head = layout.valuesOf(buffer) - layout.start(buffer);
        transfer(memory + layout.start(buffer), &one[Layout{1}.start(buffer)], head + periodBytes(buffer));
        std::byte* values = memory + layout.valuesOf(buffer);
        for (std::int64_t done = 1; done < layout.periods; done *= 2)
            transfer(values + done * periodBytes(buffer), values,
                     std::min(done, layout.periods - done) * periodBytes(buffer));
    }
}

/// The result tells whether the buffers fit.
bool compareLarge(const Gpu& gpu, std::int64_t count) {
    const Layout layout{(count / period + 3) | 1};
    std::size_t available = 0;
    std::size_t all = 0;
    check(cudaMemGetInfo(&available, &all));
    if (available < layout.bytes()) {
        std::printf("needs %zu MiB of GPU memory, and %zu are free\n", layout.bytes() >> 20, available >> 20);
        return false;
    }
    const Memory memory = deviceZeros(layout.bytes());
    const Bytes start = onePeriod();
    const std::vector<NamedPass> passes = passesOn(layout, memory.get());
    for (std::size_t index = 0; index < passes.size(); ++index) {
        const auto require = [&](bool holds, const std::string& what) {
            if (!holds)
                throw std::runtime_error(passes[index].name + (": " + what) + " differs");
        };
        Bytes wanted = start;
        runScalar(passesOn({1}, wanted.data())[index].pass);
        repeatInto(memory.get(), layout, start);
        gpu.run(passes[index].pass);
        double sums[2];
        transfer(sums, memory.get(), sizeof sums);
        for (int slot = 0; slot < 2; ++slot) {
            const double sum = reinterpret_cast<double*>(wanted.data())[slot] * static_cast<double>(layout.periods);
            require(std::abs(sums[slot] - sum) <= 1e-6 * sum, "a sum");
        }
        for (int buffer = 0; buffer < Buffers; ++buffer)
            for (const std::int64_t at : {std::int64_t{0}, count / period / 2, count / period, layout.periods - 1}) {
                Bytes got(periodBytes(buffer));
                transfer(got.data(), memory.get() + layout.valuesOf(buffer) + at * got.size(), got.size());
                require(std::equal(got.begin(), got.end(), &wanted[Layout{1}.valuesOf(buffer)]),
                        "period " + std::to_string(at) + " of buffer " + std::to_string(buffer));
            }
    }
    return true;
}

/// The result is the median of eleven runs, after a first one.
double secondsOf(const std::function<void()>& enqueue) {
    std::vector<cudaEvent_t> marks(12);
    for (cudaEvent_t& mark : marks) {
        check(cudaEventCreate(&mark));
        enqueue();
        check(cudaEventRecord(mark));
    }
    check(cudaDeviceSynchronize());
    std::vector<float> milliseconds(marks.size() - 1);
    for (std::size_t at = 0; at < milliseconds.size(); ++at)
        check(cudaEventElapsedTime(&milliseconds[at], marks[at], marks[at + 1]));
    for (cudaEvent_t mark : marks)
        check(cudaEventDestroy(mark));
    std::sort(milliseconds.begin(), milliseconds.end());
    return milliseconds[milliseconds.size() / 2] / 1000;
}

void timeKernels(const Gpu& gpu, std::int64_t count) {
    const Layout layout{count / period + 1};
    const Memory memory = deviceZeros(layout.bytes());
    const Bytes start = onePeriod();
    std::vector<NamedPass> passes = passesOn(layout, memory.get());
    const auto print = [&](const char* name, double bytesPerElement, const std::function<void()>& enqueue) {
        repeatInto(memory.get(), layout, start);
        std::printf("%s %.0f %.6e\n", name, bytesPerElement * static_cast<double>(count), secondsOf(enqueue));
    };
    print("copy", 8, [&] {
        check(cudaMemcpyAsync(memory.get() + layout.start(Master), memory.get() + layout.start(ExpAvg), 4 * count,
                              cudaMemcpyDeviceToDevice));
    });
    for (NamedPass& named : passes) {
        std::visit([&](auto& pass) { pass.count = count; }, named.pass);
        print(named.name, named.bytesPerElement, [&] { gpu.run(named.pass); });
    }
}

} // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    try {
        std::vector<std::int64_t> counts;
        for (std::size_t at = 1; at < words.size(); ++at)
            counts.push_back(std::stoll(words[at]));
        if (counts.empty())
            throw std::runtime_error("Usage: gpu_kernels compare|bounds|large|time COUNT...");
        const Gpu gpu;
        if (words[0] == "large")
            return compareLarge(gpu, counts[0]) ? 0 : 77;
        if (words[0] == "time")
            timeKernels(gpu, counts[0]);
        else if (words[0] == "bounds")
            for (const std::int64_t count : counts)
                for (const int misalignment : {0, 1})
                    runToTheBounds(gpu, count, misalignment);
        else
            compare(gpu, counts);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
