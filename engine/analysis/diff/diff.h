#pragma once

#include "engine/containers/python_value.h"
#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Both checkpoints must be whole.
DiffReply compareCheckpoints(const Layout& a, const Layout& b, const DiffRequest& request, Task& task);

/// Adds the state that differs to `reply.settings`, or to its notes where the formats or layouts explain it.
void compareSettings(const Layout& a, const Layout& b, bool weightsOnly, DiffReply& reply, Task& task);

struct ValueDifference {
    /// A path looks like "sampler.seeds[2]".
    std::string path;
    /// A side that lacks the key has no value.
    std::optional<Json> a;
    std::optional<Json> b;

    bool oneSided() const { return !a || !b; }
};

/// Compares exactly, but ignores what formats change: 0 is 0.0, a tuple is a list, a tensor of one element is its
/// number, keys have no order, and None is no key. NaN equals NaN. A tensor or long text gives its first difference.
std::vector<ValueDifference> comparePickled(const py::Value& a, const py::Value& b, const std::string& path,
                                            Task& task);

} // namespace shardscope
