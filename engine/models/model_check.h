#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

struct ModelCheck {
    /// These say which of the model's tensors are missing, and which do not fit its config.
    std::vector<Finding> findings;
    /// This says why the tensors could not be compared with a config that is there.
    std::string unexamined;
};

/// `isExplicit` says that the user named the config, rather than that it was found beside the checkpoint.
ModelCheck checkAgainstModel(const Layout& layout, bool isExplicit);

} // namespace shardscope
