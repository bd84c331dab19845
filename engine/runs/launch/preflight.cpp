#include "engine/runs/launch/preflight.h"

#include "engine/runs/folder/installed_worker.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/runs/launchers/python_worker.h"
#include "engine/support/memory.h"
#include "engine/support/text.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

/// A worker takes this much before it holds a tensor, less the libraries that all ranks share.
constexpr Index processOverhead = Index{100} << 20;

/// Returns nothing if all is well. The form plans a run at every keystroke, so a good answer is kept.
std::string libtorchProblem() {
    constexpr std::string_view workerPrefix = "shardscope-worker: ";
    static std::atomic<bool> found = false;
    const std::optional<fs::path> worker = findWorker();
    if (found || !worker || !fs::exists(workerBehind(*worker)) || worker->filename() != "shardscope-worker")
        return {};
    const CapturedOutput answer = runAndCapture({.arguments = {*worker, "--libtorch"}}, 120s);
    if (answer.succeeded()) {
        found = true;
        return {};
    }
    const std::string_view text = trimmed(answer.text);
    return text.starts_with(workerPrefix) ? std::string(text.substr(workerPrefix.size()))
                                          : fmt::format("{} does not start: {}", worker->string(), text);
}

DeviceReport askWorker() {
    const std::optional<fs::path> worker = findWorker();
    if (!worker)
        return {.problem = "shardscope-worker is not installed"};
    const CapturedOutput output = runAndCapture({.arguments = {*worker, "--devices"}}, 120s);
    for (const std::string& line : split(output.text, '\n'))
        if (line.starts_with('{') && output.succeeded())
            return fromJson<DeviceReport>(parseJson(line, "shardscope-worker --devices"));
    return {.problem = fmt::format("shardscope-worker --devices {}: {}",
                                   output.status ? output.status->description() : "did not answer",
                                   trimmed(output.text).substr(0, 500))};
}

} // namespace

const DeviceReport& localDevices() {
    static const DeviceReport devices = askWorker();
    return devices;
}

bool hasGpuDriver() {
    return fs::exists("/dev/nvidiactl") || fs::exists("/dev/dxg");
}

DeviceChoice chooseDevice(DeviceChoice asked, int ranks, const DeviceReport& devices, std::vector<Finding>& findings) {
    if (asked != DeviceChoice::Auto)
        return asked;
    if (std::ssize(devices.gpus) >= ranks)
        return DeviceChoice::Cuda;
    if (!devices.gpus.empty())
        findings.push_back({Severity::Warning, "gpus_unused",
                            fmt::format("device: {} cannot serve {} ranks, so the run is on CPUs",
                                        counted(std::ssize(devices.gpus), "GPU"), ranks),
                            fmt::format("With --ranks {} it would use them.", devices.gpus.size())});
    else if (!devices.problem.empty())
        findings.push_back({Severity::Warning, "gpus_unused",
                            "device: there is a GPU driver, but the run is on CPUs: " + devices.problem});
    return DeviceChoice::Cpu;
}

void checkGpus(const RunConfig& config, const DeviceReport& devices, std::vector<Finding>& findings) {
    const Index gpus = std::ssize(devices.gpus);
    if (gpus == 0)
        findings.push_back({Severity::Error, "no_gpu", "device: CUDA cannot be used: " + devices.problem,
                            "Use --device cpu, or a machine with an NVIDIA driver and a CUDA build of libtorch."});
    else if (gpus < config.ranks && config.backend == CommBackend::Nccl)
        findings.push_back(
            {Severity::Error, "too_few_gpus",
             fmt::format("device: {} ranks need a GPU each, and this machine has {}", config.ranks, gpus),
             fmt::format("Use --ranks {}, or \"comm_backend_name\": \"mpi\" to share GPUs.", gpus)});
    else if (gpus < config.ranks)
        findings.push_back({Severity::Warning, "shared_gpus",
                            fmt::format("device: {} ranks share {}", config.ranks, counted(gpus, "GPU"))});
}

void checkCpu(const RunConfig& config, std::string_view cpuInfo, std::vector<Finding>& findings) {
    const auto has = [&](std::string_view flag) { return cpuInfo.find(flag) != std::string_view::npos; };
    const bool fast = config.precision == Precision::Bf16 ? has("avx512_bf16") || has("amx_bf16") || has(" bf16")
                                                          : has("avx512_fp16") || has("amx_fp16") || has("asimdhp");
    if (config.precision != Precision::Fp32 && !fast)
        findings.push_back({Severity::Warning, "slow_precision",
                            fmt::format("{0}.enabled: this CPU has no {0} instructions, so matrix products may take "
                                        "over ten times as long as in fp32",
                                        nameOf(config.precision)),
                            "Train in fp32 here, or keep the model small."});
}

void checkMemory(const RunPlan& plan, Index bytesPerRank, std::vector<Finding>& findings) {
    const Index peak = plan.prediction ? plan.prediction->memory.peak : 0;
    if (peak <= bytesPerRank)
        return;
    const auto fitting =
        std::ranges::find_if(plan.stages, [&](const Prediction& stage) { return stage.memory.peak <= bytesPerRank; });
    const bool hopeless = peak - plan.prediction->memory.activations > bytesPerRank;
    findings.push_back(
        {Severity::Warning, hopeless ? "too_large" : "tight_memory",
         fmt::format("memory: each rank needs about {}, and this machine has {} for it{}", formatBytes(peak),
                     formatBytes(bytesPerRank), hopeless ? "; the run will not be started here" : ""),
         fitting != plan.stages.end()
             ? fmt::format("ZeRO stage {} would need {}.", fitting->zeroStage, formatBytes(fitting->memory.peak))
         : hopeless ? "Use more machines or a smaller model."
                    : "Use a smaller micro-batch, or activation_checkpointing."});
}

Index hostMemoryPerRank(int ranks) {
    return std::max<Index>(0, memoryOfMachine() / ranks - processOverhead);
}

void checkPrograms(const RunConfig& config, bool slurm, std::vector<Finding>& findings) {
    if (config.model.family == ModelFamily::External) {
        try {
            pythonWorker();
        } catch (const Error& error) {
            findings.push_back({Severity::Error, "no_worker", error.what()});
        }
    } else if (!findWorker()) {
        findings.push_back(
            {Severity::Error, "no_worker",
             fmt::format("shardscope-worker is neither beside {} nor on PATH", executablePath().string()),
             "Install the package shardscope-training, or build with SHARDSCOPE_TRAINING on."});
    } else if (std::string problem = libtorchProblem(); !problem.empty()) {
        findings.insert(findings.begin(), {Severity::Error, "no_libtorch", std::move(problem)});
    }
    if (slurm && !findProgram("sbatch"))
        findings.push_back({Severity::Error, "no_slurm", "sbatch is not on PATH", "Submit from a login node."});
    if (!slurm && !findMpirun())
        findings.push_back({Severity::Error, "no_mpirun", "Open MPI's mpirun is not on PATH",
                            "Install openmpi-bin, or load your cluster's Open MPI module."});
}

void checkDisk(const RunConfig& config, const RunPlan& plan, std::vector<Finding>& findings) {
    fs::path existing = plan.out;
    std::error_code error;
    while (!fs::exists(existing, error))
        existing = existing.parent_path();
    if (!fs::is_directory(existing) || ::access(existing.c_str(), W_OK | X_OK) != 0) {
        findings.push_back({Severity::Error, "bad_out",
                            fmt::format("out: {} is no folder that can be written to", existing.string())});
        return;
    }
    Index saves = config.saveInterval > 0 ? ceilDiv(plan.lastStep - plan.firstStep, config.saveInterval) : 1;
    if (config.keepCheckpoints > 0)
        saves = std::min(saves, config.keepCheckpoints + 1);
    const auto available = static_cast<Index>(fs::space(existing, error).available);
    if (!error && plan.prediction && saves > available / std::max<Index>(1, plan.prediction->checkpointBytes))
        findings.push_back(
            {Severity::Warning, "low_disk",
             fmt::format("out: {} of {} will not fit in the {} that are free", counted(saves, "checkpoint"),
                         formatBytes(plan.prediction->checkpointBytes), formatBytes(available)),
             "keep_checkpoints limits how many stay."});
}

} // namespace shardscope
