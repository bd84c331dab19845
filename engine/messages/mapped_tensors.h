#pragma once

#include "engine/support/fields.h"

namespace shardscope {

/// These tensors of one framework become those of another.
struct MappedTensors {
    std::vector<std::string> sources;
    std::vector<std::string> targets;
    /// The change reads like "split by query group", and is empty if only the name changes.
    std::string change;
    SHARDSCOPE_FIELDS(sources, targets, change)
};

} // namespace shardscope
