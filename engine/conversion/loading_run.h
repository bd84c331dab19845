#pragma once

// A writer cuts what it is given. This first gives the source the names, groups and precision of the run that will load
// the output.

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

struct FittedSource {
    std::shared_ptr<const Layout> layout;
    /// The request has all that `--like` stands for filled in.
    ReshapeRequest request;
    std::vector<std::string> warnings;
};

FittedSource fitToLoadingRun(std::shared_ptr<const Layout> source, ReshapeRequest request);

} // namespace shardscope
