#include "engine/training/state/device.h"

#include "engine/support/task.h"
#include "engine/training/state/cuda_backend.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>

namespace shardscope::training {
namespace {

/// Flat buffers are mapped, copied and sent to other ranks several times faster in pages of 2 MiB.
void adviseHugePages(void* block, std::size_t bytes) {
    constexpr std::size_t hugePage = 2 << 20;
    if (bytes >= 2 * hugePage && std::align(hugePage, hugePage, block, bytes) != nullptr)
        ::madvise(block, bytes / hugePage * hugePage, MADV_HUGEPAGE);
}

/// Each block starts with its size, in a header that keeps libtorch's alignment.
class CountingAllocator final : public c10::Allocator {
public:
    c10::DataPtr allocate(std::size_t bytes) override {
        if (bytes == 0)
            return {nullptr, nullptr, &release, at::kCPU};
        auto* header = static_cast<Index*>(c10::alloc_cpu(bytes + headerWords * sizeof(Index)));
        adviseHugePages(header, bytes);
        *header = static_cast<Index>(bytes);
        const Index now = live += *header;
        for (Index seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
        }
        return {header + headerWords, header + headerWords, &release, at::kCPU};
    }

    c10::DeleterFnPtr raw_deleter() const override { return &release; }
    void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

    static inline std::atomic<Index> live = 0;
    static inline std::atomic<Index> peak = 0;

private:
    static constexpr int headerWords = 64 / sizeof(Index);

    static void release(void* data) {
        if (data == nullptr)
            return;
        Index* header = static_cast<Index*>(data) - headerWords;
        live -= *header;
        c10::free_cpu(header);
    }
};

kernels::Numbers advanced(kernels::Numbers numbers, Index elements) {
    if (numbers.data != nullptr)
        numbers.data =
            static_cast<std::byte*>(numbers.data) + elements * (numbers.type == kernels::FloatType::F32 ? 4 : 2);
    return numbers;
}

/// One core cannot fill a large machine's memory bus. The step has no sums, so threads change no bit.
void runOnAllThreads(const kernels::AdamStep& step) {
    constexpr Index block = 1 << 20;
    const auto runBlock = [&](Index index, int) {
        const Index from = index * block;
        kernels::AdamStep part = step;
        part.count = std::min(block, step.count - from);
        part.gradient = advanced(step.gradient, from);
        part.state = {step.state.master + from, step.state.expAvg + from, step.state.expAvgSq + from,
                      advanced(step.state.weights, from)};
        part.mask = step.mask != nullptr ? step.mask + from : nullptr;
        kernels::runVectorized(part);
    };
    parallelFor(ceilDiv(step.count, block), runBlock, at::get_num_threads());
}

template <class Use>
auto withGenerator(at::Device device, Use use) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    return use(generator);
}

} // namespace

at::ScalarType scalarTypeOf(Precision precision) {
    return precision == Precision::Fp32 ? at::kFloat : precision == Precision::Bf16 ? at::kBFloat16 : at::kHalf;
}

std::string describe(at::Device device) {
    return device.is_cpu() ? "cpu" : fmt::format("{} ({})", device.str(), cuda::nameOf(device));
}

kernels::Numbers numbersOf(const at::Tensor& tensor, Index from) {
    using enum kernels::FloatType;
    const at::ScalarType type = tensor.scalar_type();
    return {static_cast<std::byte*>(tensor.data_ptr()) + from * tensor.element_size(),
            type == at::kFloat ? F32 : (type == at::kHalf ? F16 : BF16)};
}

void runPass(at::Device device, const kernels::Pass& pass) {
    if (!device.is_cpu())
        cuda::run(device, pass);
    else if (const auto* adam = std::get_if<kernels::AdamStep>(&pass))
        runOnAllThreads(*adam);
    else
        kernels::runVectorized(pass);
}

at::Tensor copyTo(at::Device device, const at::Tensor& host) {
    return device.is_cpu() ? host.clone() : host.pin_memory().to(device, host.scalar_type(), /*non_blocking=*/true);
}

std::function<void(const std::function<void()>&)> besideComputing(at::Device device) {
    if (device.is_cpu())
        return [](const std::function<void()>& work) { work(); };
    const c10::impl::VirtualGuardImpl streams(device.type());
    const auto queued = std::make_shared<c10::Event>(device.type());
    queued->record(streams.getStream(device));
    return [queued, stream = streams.getStreamFromGlobalPool(device)](const std::function<void()>& work) {
        const c10::StreamGuard guard(stream);
        queued->block(stream);
        work();
    };
}

void requireRepeatableKernels(at::Device device, bool insists) {
    if (device.is_cpu())
        return;
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/!insists);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
}

void countHostTensors() {
    static auto* allocator = new CountingAllocator; // tensors may outlive any static object
    c10::SetCPUAllocator(allocator, 1);
}

Index takePeakBytes(at::Device device) {
    return device.is_cpu() ? CountingAllocator::peak.exchange(CountingAllocator::live) : cuda::takePeakBytes(device);
}

void seedRandom(at::Device device, std::uint64_t seed) {
    withGenerator(device, [&](at::Generator& generator) { generator.set_current_seed(seed); });
}

at::Tensor randomState(at::Device device) {
    return withGenerator(device, [](at::Generator& generator) { return generator.get_state(); });
}

void setRandomState(at::Device device, const at::Tensor& state) {
    withGenerator(device, [&](at::Generator& generator) { generator.set_state(state); });
}

} // namespace shardscope::training
