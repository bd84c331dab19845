#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

struct ModelCheck {
    /// These say which of the model's tensors are missing, and which do not fit its config.
    std::vector<Finding> findings;
    /// This says why the tensors could not be compared with a config that is there.
    std::string unexamined;
};

/// The config is binding if the user named it, or if it goes into an output, and not if it merely lies beside the
/// files.
ModelCheck checkAgainstModel(const Layout& layout, bool isBinding);

} // namespace shardscope
