#pragma once

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// The user's command and all that it starts. Its output goes through a process of ours, which drops what the disk has
/// no room for, so that printing never fails in the script. Only one may exist at a time.
class CommandProcess {
public:
    /// `resume` is the checkpoint to hand over, if any. `spared` is a child of ours that is not the command's.
    CommandProcess(const RunFolder& run, const Attempt& attempt, const fs::path& resume,
                   std::optional<ProcessId> spared);
    ~CommandProcess();

    const ProcessId& id() const { return m_command->id(); }
    std::optional<ExitStatus> waitFor(std::chrono::milliseconds timeout);
    /// Signals the command's process group, as a terminal would.
    void signalGroup(int signal) const;
    /// Also reaches those that have left the group or lost their parent. Returns whether there was any.
    bool signalAll(int signal) const;

private:
    std::optional<ProcessId> m_spared;
    std::optional<ChildProcess> m_command;
};

/// Starts a process that appends its standard input to the file for as long as anyone writes, and returns. With
/// `passOn` it also writes it to standard output. This is the hidden command `copy-output`.
void copyOutputInBackground(const fs::path& file, bool passOn);

} // namespace shardscope
