#pragma once

// Where two pickled values differ, down to one element of a tensor inside them.

#include "engine/containers/python_value.h"
#include "engine/support/task.h"

namespace shardscope {

struct ValueDifference {
    /// As in "sampler.seeds[2]".
    std::string path;
    /// Nothing where that side lacks the key.
    std::optional<Json> a;
    std::optional<Json> b;

    bool oneSided() const { return !a || !b; }
};

/// Exact, but blind to what formats change: 0 is 0.0, a tuple is a list, a tensor of one element is its number, the
/// order of keys is free, and a key with None is no key. NaN equals NaN. A tensor or a long text gives its first
/// difference.
std::vector<ValueDifference> comparePickled(const py::Value& a, const py::Value& b, const std::string& path,
                                            Task& task);

} // namespace shardscope
