#pragma once

// A bounded sample of every optimizer file's masters is compared with the weights that they must round to.

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope::deepspeed {

/// What the sample shows of one file of masters and one file of weights.
struct Agreement {
    FileId masterFile = 0;
    /// This file belongs to the layout that has the weights.
    FileId weightFile = 0;
    Index values = 0;
    /// The weights' type cannot hold these masters, so they show how the optimizer rounds.
    Index inexact = 0;
    /// These count the masters that do not round to their weight, and those that are not even its neighbour.
    Index differing = 0;
    Index far = 0;
    /// These tensors differ. The master and the weight below are an example from the first.
    std::vector<std::string> tensors;
    float master = 0;
    float weight = 0;
};

/// Reads at most about a thousand values of each group in each file. `model` has the weights: the checkpoint itself,
/// or a model that was gathered from it. What cannot be read is left out.
std::vector<Agreement> sampleMasters(const Layout& checkpoint, const Layout& model, Task& task);

} // namespace shardscope::deepspeed
