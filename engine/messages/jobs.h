#pragma once

// A job is a merge or a reshape in a process of its own, which outlives the window.

#include "engine/messages/checkpoint.h"

namespace shardscope {

/// Returns the `shardscope` command that does the same, quoted for a POSIX shell.
std::string commandLineOf(const Conversion& conversion);

/// Writes nothing, whatever the conversion's `dry_run` says.
struct DryRunRequest {
    static constexpr std::string_view operation = "dry_run";
    using Reply = ConversionReply;
    Conversion conversion;
    SHARDSCOPE_FIELDS(conversion)
};

SHARDSCOPE_ENUM(JobState, Running, Finished, Failed, Cancelled);

struct JobStatus {
    std::string id;
    Conversion conversion;
    JobState state = JobState::Running;
    std::string phase;
    /// This counts the bytes of the current phase, and after the end those that were written.
    Index done = 0;
    Index total = 0;
    double bytesPerSecond = 0;
    double seconds = 0;
    std::string message;
    SHARDSCOPE_FIELDS(id, conversion, state, phase, done, total, bytesPerSecond, seconds, message)
};

struct JobsReply {
    /// The newest comes first.
    std::vector<JobStatus> jobs;
    SHARDSCOPE_FIELDS(jobs)
};

struct JobsRequest {
    static constexpr std::string_view operation = "jobs";
    using Reply = JobsReply;
    /// This job is stopped first. It removes what it has written, and is listed as running until then.
    std::string cancel;
    /// This job, which must have ended, is taken off the list first. Its output stays.
    std::string forget;
    SHARDSCOPE_FIELDS(cancel, forget)
};

struct StartJobRequest {
    static constexpr std::string_view operation = "start_job";
    using Reply = JobStatus;
    Conversion conversion;
    SHARDSCOPE_FIELDS(conversion)
};

} // namespace shardscope
