#include "app/cli/launch_arguments.h"

#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/service/run_operations.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope::cli {

std::vector<Option> LaunchArguments::withSharedOptions(std::vector<Option> options) {
    options.insert(
        options.end(),
        {{"--copy-to", &spec.copyTo, "Copy each checkpoint there in the background: s3://BUCKET/PREFIX, or a folder",
          "PLACE"},
         {"--on-alert", &spec.onAlert, "A shell command to run for each alert, and when the run fails", "COMMAND"},
         {"--slurm", &m_useSlurm, "Submit the run as a Slurm job; --dry-run shows its script"},
         {"--partition", &m_slurm.partition, "Slurm partition", "NAME"},
         {"--nodes", &m_nodes, "Slurm nodes"},
         {"--gpus", &m_gpus, "GPUs on each Slurm node"},
         {"--cpus", &m_cpus, "Cores for each Slurm task: a rank of train, or a node of run"},
         {"--time", &m_slurm.time, "Slurm time limit, near which the run saves and is requeued", "LIMIT"},
         {"--account", &m_slurm.account, "Slurm account", "NAME"}});
    return options;
}

RunSpec LaunchArguments::specWithSlurm() const {
    RunSpec complete = spec;
    if (m_useSlurm)
        complete.slurm = {m_slurm.partition, m_nodes.value_or(1), m_gpus.value_or(0),
                          m_slurm.time,      m_slurm.account,     m_cpus.value_or(0)};
    else if (m_nodes || m_gpus || m_cpus || !(m_slurm.partition + m_slurm.time + m_slurm.account).empty())
        refuse("--partition, --nodes, --gpus, --cpus, --time and --account need --slurm");
    return complete;
}

void printNotices(const std::vector<Finding>& findings) {
    for (const Finding& finding : findings)
        if (finding.severity != Severity::Error)
            printNotice(fmt::format("{}: {}{}{}", nameOf(finding.severity), finding.message,
                                    finding.advice.empty() ? "" : ". ", finding.advice));
}

void printScriptAndFindings(const RunPlan& plan, bool follows) {
    if (!plan.script.empty())
        for (const std::string& line : split("\n" + plan.script, '\n'))
            printLine(line);
    std::vector<Finding> findings = plan.findings;
    std::erase_if(findings, [](const Finding& finding) { return finding.severity == Severity::Error; });
    if (follows && !findings.empty())
        printLine();
    printFindings(findings);
}

int reportEnd(const RunFolder& run, bool json) {
    const RunStatus status = perform(RunStatusRequest{run.path()});
    json ? printJson(toJson(status)) : printStatus(status);
    if (status.state == RunState::Failed)
        failInLines(split(status.message, '\n'));
    return 0;
}

} // namespace shardscope::cli
