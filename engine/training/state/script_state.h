#pragma once

#include "engine/containers/python_value.h"

#include <map>

namespace shardscope::training {

/// What a training script keeps in a checkpoint, beside the engine's own state.
struct ScriptState {
    /// Without a tag, the checkpoint is named after its step.
    std::string tag;
    /// This dict is DeepSpeed's `client_state`.
    py::Value client = py::makeDict();
    /// This is the state of the script's own scheduler, or None.
    py::Value scheduler;
    /// Each group has a dict of all its settings. It is None where a checkpoint groups those parameters otherwise.
    std::vector<py::Value> groups;
    /// This differs by rank, and comes back only on as many ranks.
    Json ofRank;
    /// These files go into the tag's folder, by their names.
    std::map<std::string, std::string> files;
    bool withoutFrozen = false;
    bool updatesLatest = true;
};

} // namespace shardscope::training
