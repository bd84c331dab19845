#include "engine/runs/launchers/mpirun.h"

#include "engine/runs/launchers/python_worker.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/text.h"

#include <unistd.h>

#include <re2/re2.h>

#include <algorithm>
#include <map>

namespace shardscope {
namespace {

/// mpirun passes its environment only to the ranks on its own host.
std::vector<std::string> forwardedVariables() {
    std::vector<std::string> prefixes{"NCCL_", "OMP_", "SHARDSCOPE_", "LD_LIBRARY_PATH=", "PYTORCH_",
                                      "FI_",   "UCX_", "HF_",         "CUDA_DEVICE_",     "AWS_"};
    // Slurm gives each node its own list of GPUs, which this node's must not replace.
    if (environmentValue("SLURM_JOB_ID").empty())
        prefixes.emplace_back("CUDA_VISIBLE_DEVICES=");
    std::vector<std::string> names;
    for (char** entry = environ; *entry != nullptr; ++entry) {
        const std::string_view text = *entry;
        if (std::ranges::any_of(prefixes, [&](const std::string& prefix) { return text.starts_with(prefix); }))
            names.emplace_back(text.substr(0, text.find('=')));
    }
    return names;
}

void setDefault(ProcessOptions& options, const std::string& name, const std::string& value) {
    if (std::getenv(name.c_str()) == nullptr)
        options.environment.emplace_back(name, value);
}

} // namespace

std::optional<fs::path> findWorker() {
    if (const std::string own = environmentValue("SHARDSCOPE_WORKER"); !own.empty())
        return fs::absolute(own);
    return findSiblingProgram("shardscope-worker");
}

std::optional<fs::path> findMpirun() {
    // Debian gives it this name when MPICH is the default.
    const std::optional<fs::path> openMpi = findProgram("mpirun.openmpi");
    return openMpi ? openMpi : findProgram("mpirun");
}

std::vector<HostSlots> readHostfile(const fs::path& file) {
    // A name starts with a letter or digit, so that ssh cannot take it for an option.
    static const RE2 pattern(R"((?i)(\w[\w.@-]*)(?:\s+slots\s*=\s*(\d{1,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?)");
    std::string text = readText(file, 16 << 20);
    RE2::GlobalReplace(&text, "\r\n?", "\n");
    std::vector<HostSlots> hosts;
    std::map<std::string, std::size_t> positions;
    Index number = 0;
    Index total = 0;
    for (const std::string& rawLine : split(text, '\n')) {
        ++number;
        const std::string line(trimmed(std::string_view(rawLine).substr(0, rawLine.find('#'))));
        if (line.empty())
            continue;
        std::string host;
        std::string slots;
        if (!RE2::FullMatch(line, pattern, &host, &slots) || parseIndex(slots) == 0)
            refuse("{}:{}: expected a line such as 'node1 slots=8', found '{}'", file.string(), number,
                   line.substr(0, 100));
        const auto [position, isNew] = positions.emplace(host, hosts.size());
        if (isNew)
            hosts.push_back({host, 0});
        const Index count = parseIndex(slots).value_or(1);
        hosts[position->second].ranks += static_cast<int>(count);
        if (total += count; total > maxRanks)
            refuse("{} has more than {} slots", file.string(), maxRanks);
    }
    if (hosts.empty())
        refuse("{} names no host", file.string());
    return hosts;
}

bool runsLocally(const std::string& hostfile, bool slurm) {
    return hostfile.empty() && !slurm && nodesOfSlurmJob() == 1;
}

ProcessOptions mpirunFor(const MpirunLaunch& launch) {
    const std::optional<fs::path> mpirun = findMpirun();
    if (!mpirun)
        fail("Open MPI's mpirun is not on PATH on {}", hostName());
    ProcessOptions options{.arguments = {*mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np",
                                         std::to_string(launch.ranks)},
                           .ownSession = true};
    std::vector<std::string>& words = options.arguments;
    if (!launch.hosts.empty()) {
        std::string lines;
        for (const HostSlots& host : launch.hosts)
            lines += fmt::format("{} slots={}\n", host.host, host.ranks);
        replaceFile(launch.folder / "hosts", lines);
        words.insert(words.end(), {"--hostfile", launch.folder / "hosts"});
    }
    if (launch.hosts.empty() && runsLocally({}, false)) {
        // One machine needs no ssh, and no port that others can reach.
        setDefault(options, "OMPI_MCA_plm", "isolated");
        setDefault(options, "OMPI_MCA_oob_tcp_if_include", "lo");
    } else {
        // mpirun then names a silent host well before the run counts as stalled, and that host ends its ranks.
        const std::string interval = std::to_string(std::clamp(static_cast<int>(launch.timeoutSeconds / 8), 1, 15));
        setDefault(options, "OMPI_MCA_oob_tcp_keepalive_time", interval);
        setDefault(options, "OMPI_MCA_oob_tcp_keepalive_intvl", interval);
        setDefault(options, "OMPI_MCA_oob_tcp_keepalive_probes", "3");
        for (const std::string& name : forwardedVariables())
            words.insert(words.end(), {"-x", name});
    }
    return options;
}

std::optional<bool> hostsHaveGpus(const std::string& hostfile, int ranks, const fs::path& folder) {
    constexpr int seconds = 30;
    ProcessOptions options =
        mpirunFor({ranks, hostfile.empty() ? std::vector<HostSlots>() : readHostfile(hostfile), folder, seconds});
    options.arguments.insert(
        options.arguments.end(),
        {"sh", "-c", "if [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; then echo gpu=1; else echo gpu=0; fi"});
    const CapturedOutput output = runAndCapture(options, std::chrono::seconds(seconds));
    fs::remove(folder / "hosts");
    return output.succeeded() ? std::optional(output.text.find("gpu=0") == std::string::npos) : std::nullopt;
}

ProcessOptions prepareMpirun(const RunFolder& run, const Attempt& attempt, const RunConfig& config) {
    const std::optional<fs::path> worker = findWorker();
    const bool isBuiltIn = config.model.family != ModelFamily::External;
    if (isBuiltIn && !worker)
        fail("shardscope-worker is not on PATH on {}", hostName());
    ProcessOptions options =
        mpirunFor({attempt.ranks, attempt.hostfile.empty() ? std::vector<HostSlots>() : readHostfile(attempt.hostfile),
                   run.attemptFolder(attempt.number), config.timeoutSeconds});
    options.output = run.outputFile(attempt.number);
    // Slurm preempts with SIGTERM to every process, on which mpirun would kill the ranks before they have saved.
    options.survivesTermination = true;
    if (runsLocally(attempt.hostfile, false) && !config.cudaAware) {
        setDefault(options, "OMPI_MCA_pml", "ob1");
        setDefault(options, "OMPI_MCA_btl", "self,vader");
    }
    // A rank that spins while it waits takes the core from the one that it waits for.
    if (attempt.device == DeviceChoice::Cpu)
        setDefault(options, "OMPI_MCA_mpi_yield_when_idle", "1");
    for (const std::string& word : isBuiltIn ? std::vector<std::string>{*worker} : pythonWorker())
        options.arguments.push_back(word);
    options.arguments.push_back(run.path());
    return options;
}

MpirunComplaint readComplaint(std::string_view output) {
    static const RE2 killed(R"(process rank (\d+) with PID \d+ on node \S+ exited on signal (\d+ \([^)]*\)))");
    static const RE2 unreachable(R"(Remote daemon *: \S+ on node (\S+))");
    // Open MPI 5 wraps its messages.
    std::string text = validUtf8(output);
    RE2::GlobalReplace(&text, R"(\s+)", " ");
    MpirunComplaint complaint;
    if (int rank = 0; RE2::PartialMatch(text, killed, &rank, &complaint.signal))
        complaint.killedRank = rank;
    RE2::PartialMatch(text, unreachable, &complaint.unreachableHost);
    return complaint;
}

} // namespace shardscope
