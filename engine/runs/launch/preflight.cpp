#include "engine/runs/launch/preflight.h"

#include "engine/runs/installed_worker.h"
#include "engine/runs/launch/mpirun.h"
#include "engine/support/text.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

/// What a worker takes before it holds a tensor, less the libraries that all ranks share.
constexpr Index processOverhead = Index{100} << 20;

/// Empty if all is well. The form plans a run at every keystroke, so a good answer is kept.
std::string libtorchProblem() {
    constexpr std::string_view workerPrefix = "shardscope-worker: ";
    static std::atomic<bool> found = false;
    const std::optional<fs::path> worker = findWorker();
    if (found || !worker || !fs::exists(workerBehind(*worker)) || worker->filename() != "shardscope-worker")
        return {};
    const CapturedOutput answer = runAndCapture({.arguments = {*worker, "--libtorch"}}, 120s);
    if (answer.status && answer.status->succeeded()) {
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
        if (line.starts_with('{') && output.status && output.status->succeeded())
            return fromJson<DeviceReport>(parseJson(line, "shardscope-worker --devices"));
    return {.problem = fmt::format("shardscope-worker --devices {}: {}",
                                   output.status ? output.status->description() : "did not answer",
                                   trimmed(output.text).substr(0, 500))};
}

Index largestId(std::string_view bytes, std::size_t width) {
    std::uint32_t largest = 0;
    for (std::size_t at = 0; at + width <= bytes.size(); at += width) {
        std::uint32_t id = 0;
        std::memcpy(&id, bytes.data() + at, width);
        largest = std::max(largest, id);
    }
    return largest;
}

/// Reads its first MiB only; the worker checks each id that it uses.
void checkDataFile(const RunConfig& config, std::string_view key, const fs::path& path, Index shares,
                   std::vector<Finding>& findings) {
    const auto report = [&](Severity severity, const std::string& message, std::string advice = {}) {
        findings.push_back({severity, "bad_data", fmt::format("data.{}: {}", key, message), std::move(advice)});
    };
    std::string head;
    Index size = 0;
    try {
        const FileHandle file = FileHandle::openToRead(path);
        size = file.stamp().size;
        head = file.readAt(0, std::min<Index>(size, 1 << 20));
    } catch (const Error& error) {
        return report(Severity::Error, error.what());
    }
    const std::string name = path.filename().string();
    const std::string extension = lowerCase(path.extension().string());
    if (extension == ".npy") {
        if (!head.starts_with("\x93NUMPY"))
            report(Severity::Error, name + " is no NumPy file");
        return;
    }
    const bool isText = extension != ".bin";
    const Index width = isText ? 1 : config.data.tokenBytes;
    const Index needed = shares * (config.data.sequenceLength + 1);
    if (size % width != 0)
        report(Severity::Error,
               fmt::format("{} has {} bytes, which is no whole number of {}-byte ids", name, size, width),
               "data.dtype says whether they are uint16 or uint32.");
    else if (size / width < needed)
        report(Severity::Error,
               fmt::format("{} has {}, and sequences of {} need at least {}{}", name, counted(size / width, "token"),
                           config.data.sequenceLength, formatCount(needed),
                           shares > 1 ? ", as a twentieth is held out for validation" : ""));
    else if (const Index id = largestId(head, static_cast<std::size_t>(width)); id >= config.model.vocabulary)
        report(Severity::Error,
               fmt::format("{} holds the token {}, beyond the vocabulary of {}", name, id, config.model.vocabulary),
               isText ? "Text is read as bytes, so vocab_size should be 256."
                      : "Check vocab_size, and whether data.dtype is uint16 or uint32.");
    else if (isText && head.find('\0') != std::string::npos)
        report(Severity::Warning, name + " does not look like UTF-8 text, but is read as such, byte by byte",
               "Unpack or convert it; files of token ids end in .bin or .npy.");
    else if (isText && !config.model.pretrained.empty() && config.model.vocabulary > 256)
        report(Severity::Warning, name + " is read as bytes, which are not the pretrained model's tokens",
               "Tokenize it into a .bin or .npy file with the model's tokenizer.");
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
    const Index peak = plan.prediction->memory.peak;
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
    struct sysinfo machine{};
    ::sysinfo(&machine);
    const auto total = static_cast<Index>((machine.totalram + machine.totalswap) * machine.mem_unit);
    return std::max<Index>(0, total / ranks - processOverhead);
}

void checkPrograms(bool slurm, std::vector<Finding>& findings) {
    if (!findWorker())
        findings.push_back(
            {Severity::Error, "no_worker",
             fmt::format("shardscope-worker is neither beside {} nor on PATH", executablePath().string()),
             "Install the package shardscope-training, or build with SHARDSCOPE_TRAINING on."});
    if (std::string problem = libtorchProblem(); !problem.empty())
        findings.insert(findings.begin(), {Severity::Error, "no_libtorch", std::move(problem)});
    if (slurm && !findProgram("sbatch"))
        findings.push_back({Severity::Error, "no_slurm", "sbatch is not on PATH", "Submit from a login node."});
    if (!slurm && !findMpirun())
        findings.push_back({Severity::Error, "no_mpirun", "Open MPI's mpirun is not on PATH",
                            "Install openmpi-bin, or load your cluster's Open MPI module."});
}

void checkData(const RunConfig& config, std::vector<Finding>& findings) {
    const DataConfig& data = config.data;
    if (!data.train.empty())
        checkDataFile(config, "train", data.train, data.validation.empty() ? 20 : 1, findings);
    if (!data.validation.empty())
        checkDataFile(config, "validation", data.validation, 1, findings);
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
    if (!error && saves > available / std::max<Index>(1, plan.prediction->checkpointBytes))
        findings.push_back(
            {Severity::Warning, "low_disk",
             fmt::format("out: {} of {} will not fit in the {} that are free", counted(saves, "checkpoint"),
                         formatBytes(plan.prediction->checkpointBytes), formatBytes(available)),
             "keep_checkpoints limits how many stay."});
}

} // namespace shardscope
