#pragma once

// A job is a merge or a reshape in a process of its own, which outlives the window.

#include "engine/messages/checkpoint.h"

namespace shardscope {

/// The `shardscope` command that does the same, for a POSIX shell.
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
    /// Bytes of this phase; after the end, those that were written.
    Index done = 0;
    Index total = 0;
    double bytesPerSecond = 0;
    double seconds = 0;
    /// Why it failed.
    std::string message;
    SHARDSCOPE_FIELDS(id, conversion, state, phase, done, total, bytesPerSecond, seconds, message)
};

struct JobsReply {
    /// The newest first.
    std::vector<JobStatus> jobs;
    SHARDSCOPE_FIELDS(jobs)
};

struct JobsRequest {
    static constexpr std::string_view operation = "jobs";
    using Reply = JobsReply;
    /// A job to stop first. It removes what it has written, and is listed as running until then.
    std::string cancel;
    /// A job that has ended, to take off the list first. Its output stays.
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
