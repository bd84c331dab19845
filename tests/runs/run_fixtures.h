#pragma once

#include "engine/runs/run_folder.h"
#include "tests/support/testing.h"

namespace shardscope::testing {

fs::path examplePath(std::string_view name);

/// A GPT-2 of 6,320 parameters on the example text, with `assignments` applied as by --set.
Json tinyConfig(const std::vector<std::string>& assignments = {});
/// Writes it to `file`, and returns that.
std::string writeTinyConfig(const fs::path& file, const std::vector<std::string>& assignments = {});

/// Every finding's "code: message", a line each.
std::string textOf(const std::vector<Finding>& findings);

/// Writes a run's folder as ranks would, without any.
class ScriptedRun {
public:
    explicit ScriptedRun(const fs::path& folder) : run(folder) {}

    void beginAttempt(const Json& config, int ranks, Index resumeStep = 0);
    void record(int rank, const std::vector<EventBody>& events) const;
    void appendBytes(int rank, std::string_view bytes) const;
    /// Rank 0's, with a loss of `loss(step)`.
    void recordSteps(Index first, Index last, const std::function<double(Index)>& loss) const;
    void end(RunState state, Index step) const;

    RunFolder run;
    Attempt attempt{.number = 0};
};

/// `shardscope status --json`.
Json statusOfRun(const fs::path& run);
/// False if it does not come about in time.
bool waitFor(const std::function<bool()>& condition, int seconds = 240);
/// Those that the last attempt's pulses and supervisor name, and that are alive.
std::vector<ProcessId> livingProcessesOf(const fs::path& run);

/// Kills what a failed test leaves running.
class RunGuard {
public:
    explicit RunGuard(fs::path run) : m_run(std::move(run)) {}
    ~RunGuard();

private:
    fs::path m_run;
};

} // namespace shardscope::testing
