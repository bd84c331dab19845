#pragma once

// A bounded sample of every optimizer file's masters, held against the weights that they must round to.

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope::deepspeed {

/// What the sample shows of one file of masters and one file of weights.
struct Agreement {
    FileId masterFile = 0;
    /// A file of the layout that has the weights.
    FileId weightFile = 0;
    Index values = 0;
    /// Masters that the weights' type cannot hold, and that so show how the optimizer rounds.
    Index inexact = 0;
    /// Masters that do not round to their weight, and those of them that are not even its neighbour.
    Index differing = 0;
    Index far = 0;
    /// The tensors that differ, with one master and weight of the first.
    std::vector<std::string> tensors;
    float master = 0;
    float weight = 0;
};

/// Reads at most about a thousand values of each group in each file. `model` has the weights: the checkpoint itself,
/// or a model that was gathered from it. What cannot be read is left out.
std::vector<Agreement> sampleMasters(const Layout& checkpoint, const Layout& model, Task& task);

} // namespace shardscope::deepspeed
