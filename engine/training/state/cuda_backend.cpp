#include "engine/training/state/cuda_backend.h"

#include "engine/training/collectives/gpu_transports.h"
#include "kernels/optimizer_cuda.h"

#include <ATen/Context.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

namespace shardscope::training::cuda {
namespace {

constexpr int oldestArchitecture = 8;
/// This is added to the run's time-out, so that its supervisor, which sees all ranks, names a stalled one first.
constexpr double supervisorsLead = 10;

/// libtorch's CUDA half brings over a gigabyte of libraries, which a run on CPUs need not load.
void loadLibTorchCuda() {
    if (::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL) == nullptr)
        refuse("libtorch's CUDA library cannot be loaded: {}", ::dlerror());
    // libtorch looks for it once, and remembers.
    if (!at::detail::getCUDAHooks().isBuilt())
        refuse("libtorch was used before its CUDA library was loaded; make the Cluster first");
}

cudaDeviceProp propertiesOf(int gpu) {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, gpu));
    return properties;
}

/// Returns at least one, or refuses with the reason.
std::vector<GpuInfo> usableGpus() {
    loadLibTorchCuda();
    // Without a GPU, C10_CUDA_CHECK throws even on success.
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        refuse("no NVIDIA driver is installed");
    if (driver / 1000 < CUDART_VERSION / 1000)
        refuse("the NVIDIA driver supports CUDA {}.{}, and this libtorch needs {}", driver / 1000, driver % 1000 / 10,
               CUDART_VERSION / 1000);
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"); status == cudaErrorNoDevice && visible != nullptr)
        refuse("CUDA_VISIBLE_DEVICES is '{}', which leaves no GPU", visible);
    if (status != cudaSuccess || count == 0)
        refuse("the NVIDIA driver offers no GPU: {}", cudaGetErrorString(status));
    std::vector<GpuInfo> gpus;
    for (int gpu = 0; gpu < count; ++gpu) {
        const cudaDeviceProp properties = propertiesOf(gpu);
        if (properties.major < oldestArchitecture)
            refuse("GPU {} ({}) has compute capability {}.{}, and {}.0 is needed; CUDA_VISIBLE_DEVICES can hide it",
                   gpu, properties.name, properties.major, properties.minor, oldestArchitecture);
        gpus.push_back({properties.name, static_cast<Index>(properties.totalGlobalMem)});
    }
    return gpus;
}

kernels::CudaWorkspace* workspaceOf(c10::cuda::CUDAStream stream) {
    static std::mutex mutex;
    // The map is never freed, because the CUDA runtime may end before a static object does.
    static auto& workspaces = *new std::map<std::pair<int, c10::StreamId>, at::Tensor>;
    const std::lock_guard lock(mutex);
    at::Tensor& workspace = workspaces[{stream.device_index(), stream.id()}];
    if (!workspace.defined())
        workspace = at::zeros({sizeof(kernels::CudaWorkspace)}, at::TensorOptions(stream.device()).dtype(at::kByte));
    return static_cast<kernels::CudaWorkspace*>(workspace.data_ptr());
}

} // namespace

DeviceReport report() {
    try {
        return {usableGpus()};
    } catch (const Error& error) {
        return {.problem = error.what()};
    }
}

at::Device select(int localRank) {
    // A scheduler may show each rank only its own GPU, so fewer GPUs than ranks are left for NCCL to refuse.
    const auto gpu = static_cast<c10::DeviceIndex>(localRank % std::ssize(usableGpus()));
    // Unlike the call of libtorch, this gives even GPU 0 its context before MPI or NCCL looks for one.
    C10_CUDA_CHECK(cudaSetDevice(gpu));
    at::globalContext().lazyInitDevice(at::kCUDA);
    return {at::kCUDA, gpu};
}

std::shared_ptr<Transport> connect(std::shared_ptr<Transport> mpi, at::Device device, const RunConfig& config) {
    if (mpi->size() == 1)
        return mpi;
    if (config.backend == CommBackend::Nccl)
        return connectNccl(std::move(mpi), device, config.timeoutSeconds + supervisorsLead);
    return connectMpiForGpus(std::move(mpi), config.cudaAware);
}

std::string nameOf(at::Device device) {
    return propertiesOf(device.index()).name;
}

void run(at::Device device, const kernels::Pass& pass) {
    const c10::cuda::CUDAGuard guard(device);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(kernels::runCuda(pass, workspaceOf(stream), stream));
}

Index takePeakBytes(at::Device device) {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    constexpr auto allPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const Index peak = allocator::getDeviceStats(device.index()).allocated_bytes[allPools].peak;
    allocator::resetPeakStats(device.index());
    return peak;
}

} // namespace shardscope::training::cuda
