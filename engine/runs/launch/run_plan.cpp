#include "engine/runs/launch/run_plan.h"

#include "engine/analysis/values/damage.h"
#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/prediction.h"
#include "engine/runs/launch/checkpoint_copies.h"
#include "engine/runs/launch/preflight.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <algorithm>
#include <fstream>

namespace shardscope {
namespace {

class Planner {
public:
    explicit Planner(const RunSpec& spec) : m_spec(spec), m_run(spec.out), m_findings(m_plan.findings) {}

    RunPlan plan() {
        guard("bad_out", [&] { checkFolder(); });
        if (guard("bad_config", [&] { m_plan.config = mergedConfig(); }) && guard("bad_ranks", [&] { place(); }))
            guard("bad_config", [&] { checkRun(); });
        rankFindings(m_findings);
        m_plan.ready = !hasError(m_findings);
        return std::move(m_plan);
    }

private:
    template <class Check>
    bool guard(const char* code, Check check) {
        try {
            check();
            return true;
        } catch (const std::runtime_error& error) {
            m_findings.push_back({Severity::Error, code, error.what()});
            return false;
        }
    }

    void checkFolder() {
        if (m_spec.out.empty())
            return;
        const std::string& out = m_plan.out = m_run.path().string();
        if (m_run.attemptCount() == 0) {
            if (m_spec.resume == "")
                refuse("resume: {} holds no run to resume", out);
            for (const fs::path& ours : {m_run.configFile(), m_run.checkpoints()})
                if (fs::exists(ours) && !fs::is_empty(ours))
                    refuse("out: {} is no run, and its {} would be replaced", out, ours.filename().string());
            return;
        }
        m_last = m_run.lastAttempt();
        if (m_last->script)
            refuse("out: {} holds the run of a script, which `shardscope run` continues", out);
        const RunStatus status = briefStatusOf(m_run);
        if (status.state == RunState::Running && !isOwnRequeuedJob(status))
            refuse("out: the run in {} is still running; stop it first", out);
        // A run that failed before its first step has nothing to keep.
        if (!m_spec.resume && (status.step > 0 || status.state != RunState::Failed))
            refuse("out: {} already holds a run, at step {}; continue it with --resume, or choose another folder", out,
                   status.step);
    }

    static bool isOwnRequeuedJob(const RunStatus& status) {
        return status.activity == "queued" && status.slurmJob == environmentValue("SLURM_JOB_ID");
    }

    Json mergedConfig() {
        const fs::path folder = m_spec.folder.empty() ? fs::current_path() : fs::path(m_spec.folder);
        Json config = Json::Object();
        if (m_spec.configs.empty() && trimmed(m_spec.text).empty()) {
            if (!m_last || !m_spec.resume)
                refuse("config: missing; only a run that is resumed has one already");
            config = m_last->config;
        }
        for (const std::string& file : m_spec.configs)
            mergeConfig(config, readConfigFile(file, m_findings));
        if (!trimmed(m_spec.text).empty())
            mergeConfig(config, parseConfig(m_spec.text, "config", folder, m_findings));
        for (const std::string& assignment : m_spec.set)
            applyAssignment(config, assignment, folder);
        return config;
    }

    /// Chooses the number of ranks and their device.
    void place() {
        m_local = runsLocally(m_spec.hostfile, m_spec.slurm.has_value());
        m_plan.device = m_spec.device;
        if (m_spec.slurm)
            return placeInSlurm(*m_spec.slurm);
        const bool mayUseGpus =
            m_spec.device == DeviceChoice::Cuda || (m_spec.device == DeviceChoice::Auto && hasGpuDriver());
        const DeviceReport devices = mayUseGpus ? localDevices() : DeviceReport();
        int usual = m_last && m_spec.resume ? m_last->ranks : std::max(1, static_cast<int>(devices.gpus.size()));
        if (!m_spec.hostfile.empty()) {
            usual = 0;
            for (const HostSlots& host : readHostfile(m_spec.hostfile))
                usual += host.ranks;
            if (m_spec.ranks > usual)
                refuse("ranks: {} are more than the {} of the host file", *m_spec.ranks, counted(usual, "slot"));
        }
        m_plan.ranks = m_spec.ranks.value_or(usual);
        m_plan.device = chooseDevice(m_spec.device, m_local ? m_plan.ranks : 1, devices, m_findings);
    }

    void placeInSlurm(const SlurmOptions& slurm) {
        if (!m_spec.hostfile.empty())
            refuse("hostfile: Slurm chooses the hosts of a Slurm job");
        if (m_spec.device == DeviceChoice::Cuda && slurm.gpus == 0)
            refuse("device: the Slurm job asks for no GPUs; give --gpus");
        const Index usual = Index{slurm.nodes} * std::max(1, slurm.gpus);
        m_plan.ranks = m_spec.ranks.value_or(static_cast<int>(std::clamp<Index>(usual, 0, maxRanks + 1)));
        if (m_spec.device == DeviceChoice::Auto)
            m_plan.device = slurm.gpus > 0 ? DeviceChoice::Cuda : DeviceChoice::Cpu;
        m_plan.script = slurmScript(slurm, m_plan.ranks, m_run);
    }

    void checkRun() {
        const CheckedConfig checked = checkConfig(m_plan.config, m_plan.ranks, m_plan.device);
        const RunConfig& config = checked.config;
        m_findings.insert(m_findings.end(), checked.findings.begin(), checked.findings.end());
        const bool isBuiltIn = config.model.family != ModelFamily::External;
        checkPrograms(config, m_spec.slurm.has_value(), m_findings);
        checkData(config, m_findings);
        if (hasError(checked.findings))
            return;
        m_plan.description = describe(config);
        if (isBuiltIn)
            predictStages(config);
        if (m_spec.resume)
            guard("bad_resume", [&] { planResume(config); });
        guard("bad_copy_to", [&] { checkPlaceForCopies(m_spec, m_plan.firstStep); });
        if (isBuiltIn && m_plan.resume.empty() && !config.model.pretrained.empty())
            checkPretrained(config);
        m_plan.lastStep = std::min(config.steps, m_spec.until.value_or(config.steps));
        if (m_plan.firstStep >= m_plan.lastStep)
            m_findings.push_back(
                {Severity::Error, "nothing_to_do",
                 fmt::format("{}: the run would start after step {} and end at step {}",
                             m_plan.lastStep < config.steps ? "until" : "steps", m_plan.firstStep, m_plan.lastStep),
                 m_plan.lastStep < config.steps ? "" : "To train on, add --set steps=N."});
        if (!m_plan.out.empty())
            checkDisk(config, m_plan, m_findings);
        if (m_local)
            checkMachine(config);
    }

    void predictStages(const RunConfig& config) {
        m_plan.prediction = predict(config);
        for (int stage = 0; stage <= 3; ++stage) {
            Json document = m_plan.config;
            applyAssignment(document, fmt::format("zero_optimization.stage={}", stage), "/");
            const CheckedConfig other = checkConfig(document, m_plan.ranks, m_plan.device);
            if (!hasError(other.findings))
                m_plan.stages.push_back(predict(other.config));
        }
    }

    void planResume(const RunConfig& config) {
        const ResumePoint point = findResumePoint(m_run, *m_spec.resume, config, m_findings);
        m_plan.resume = point.path.string();
        m_plan.firstStep = point.step;
        const Json trainedOn = m_last ? m_last->config["data"]["train"] : Json();
        // A pretrained model's data has been checked against that model.
        if (!point.path.empty() && config.model.pretrained.empty())
            checkResumedData(config, point.path, trainedOn.isString() ? trainedOn.string() : "", m_findings);
        if (m_last)
            noteConfigChanges(m_last->config, m_plan.config, m_findings);
    }

    void checkPretrained(const RunConfig& config) {
        if (!guard("bad_model", [&] { checkPretrainedWeights(config, m_findings); }))
            m_findings.back().message.insert(0, "model: ");
    }

    void checkMachine(const RunConfig& config) {
        if (config.device == DeviceChoice::Cpu) {
            std::string cpuInfo;
            std::getline(std::ifstream("/proc/cpuinfo"), cpuInfo, '\0');
            checkCpu(config, cpuInfo, m_findings);
            checkMemory(m_plan, hostMemoryPerRank(config.ranks), m_findings);
            return;
        }
        const DeviceReport& devices = localDevices();
        checkGpus(config, devices, m_findings);
        if (!devices.gpus.empty())
            checkMemory(m_plan, devices.gpus[0].memoryBytes / ceilDiv(config.ranks, std::ssize(devices.gpus)),
                        m_findings);
    }

    const RunSpec& m_spec;
    RunFolder m_run;
    RunPlan m_plan;
    std::vector<Finding>& m_findings;
    std::optional<Attempt> m_last;
    bool m_local = true;
};

} // namespace

RunPlan planRun(const RunSpec& spec) {
    return spec.script ? planScript(spec) : Planner(spec).plan();
}

Attempt addAttempt(const RunSpec& spec, const RunPlan& plan) {
    if (spec.out.empty())
        refuse("a run needs a folder: give --out");
    std::vector<Finding> findings = plan.findings;
    for (Finding& finding : findings)
        if (finding.code == "too_large")
            finding.severity = Severity::Error;
    refuseErrors(findings);

    const RunFolder run(spec.out);
    const int count = run.attemptCount();
    if (count > 0 && !fs::exists(run.outcomeFile(count)) && !spec.slurm &&
        briefStatusOf(run).state == RunState::Running)
        refuse("another launch has just started the run in {}", plan.out);
    if (spec.script)
        return addScriptAttempt(spec, plan);
    Attempt attempt{.number = count + 1,
                    .ranks = plan.ranks,
                    .device = plan.device,
                    .resume = plan.resume,
                    .resumeStep = plan.firstStep,
                    .started = secondsSinceEpoch(),
                    .config = plan.config,
                    .findings = plan.findings,
                    .hostfile = spec.hostfile.empty() ? "" : fs::absolute(spec.hostfile).string(),
                    .slurm = spec.slurm,
                    .copyTo = placeForCopies(spec)};
    // The hosts are asked only now, because the window plans a run at every keystroke.
    if (spec.device == DeviceChoice::Auto && !spec.slurm && !runsLocally(spec.hostfile, false)) {
        fs::create_directories(run.attemptFolder(count + 1).parent_path());
        if (const auto onGpus = hostsHaveGpus(attempt.hostfile, plan.ranks, run.attemptFolder(count + 1).parent_path()))
            attempt.device = *onGpus ? DeviceChoice::Cuda : DeviceChoice::Cpu;
    }
    if (plan.lastStep < configOf(attempt).steps)
        attempt.until = plan.lastStep;
    run.addAttempt(attempt,
                   {.onAlert = spec.onAlert.empty() && spec.resume ? run.commandsOf(count).onAlert : spec.onAlert});
    setAsideLaterCheckpoints(run, attempt);
    return attempt;
}

void launchDetached(const RunFolder& run, const Attempt& attempt) {
    try {
        if (attempt.slurm)
            return submitToSlurm(run, attempt);
        startDetached(
            {.arguments = {findSiblingProgram("shardscope").value_or(executablePath()), "supervise", run.path()},
             .output = run.outputFile(attempt.number)});
    } catch (const Error& error) {
        writeOutcome(run, attempt.number, {.state = RunState::Failed, .message = error.what()});
        throw;
    }
}

} // namespace shardscope
