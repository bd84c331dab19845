#pragma once

// These options append to a checkpoint's edits, in the order in which they are given.

#include "app/cli/command.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::cli {

/// Every command that opens a checkpoint takes `--edits` and `--input`.
std::vector<Option> editsFileOptions(CheckpointRef& checkpoint);

/// The commands that write also have an option for each common edit.
class EditOptions {
public:
    explicit EditOptions(CheckpointRef& checkpoint) : m_checkpoint(checkpoint) {}

    std::vector<Option> options();
    /// Gives each `--take` without a `--from` after it the one before it. Call it once all options are read.
    void finish();

    /// This is the last `--from`, for a command that uses one by itself.
    std::string from;

private:
    CheckpointRef& m_checkpoint;
};

} // namespace shardscope::cli
