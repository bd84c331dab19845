#pragma once

// A job is a folder under $XDG_STATE_HOME/shardscope/jobs:
//   job.json       what to do
//   process.json   who does it
//   events.jsonl   its progress; the last record says how it ended
//   cancel         asks it to stop
//   output.log     what the process printed

#include "engine/messages/jobs.h"
#include "engine/service/context.h"
#include "engine/support/file.h"

namespace shardscope {

ConversionReply handle(const DryRunRequest& request, Context& context);
JobStatus handle(const StartJobRequest& request, Context& context);
JobsReply handle(const JobsRequest& request, Context& context);

/// Runs in the job's own process, and returns the exit status.
int runJob(const fs::path& folder);

} // namespace shardscope
