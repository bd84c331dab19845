#pragma once

// The checkpoint commands as functions. Link Shardscope::engine.
//
//     const ConversionReply reply = perform(MergeRequest{.source = {"saves"}, .destination = "model.safetensors"});
//
// The interface is perform, Task, Error, and the requests and replies of Inspect, Merge, Reshape, Verify, Latest, Diff,
// Doctor, Statistics and Values. Their members are the keys of the commands' --json. More may be added, so name the
// ones that you set.

#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"

namespace shardscope {

/// `task` is told the progress, and lets another thread cancel. Throws Error.
template <class Request>
typename Request::Reply perform(const Request& request, Task& task) {
    CheckpointCache checkpoints;
    Context context{task, checkpoints};
    return handle(request, context);
}

template <class Request>
typename Request::Reply perform(const Request& request) {
    Task task;
    return perform(request, task);
}

} // namespace shardscope
