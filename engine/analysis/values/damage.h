#pragma once

// Reading what is left of a checkpoint that may be damaged.

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope {

/// Runs `read`. A damaged checkpoint is expected to have lost values, so then its error is returned instead of thrown.
template <class Read>
std::string damageIn(bool whole, Read read) {
    try {
        read();
    } catch (const Error& error) {
        if (whole || error.kind() == Error::Kind::Cancelled)
            throw;
        return error.what();
    }
    return {};
}

using TensorContent = std::pair<const Tensor*, const Content*>;

std::vector<TensorContent> contentsOf(const Layout& layout);

struct ReplicaReport {
    std::vector<Finding> findings;
    /// Contents whose copies were compared, and those with a copy that cannot be read.
    Index compared = 0;
    Index lost = 0;
};

/// Compares the copies of those contents that should have equal ones.
ReplicaReport checkReplicas(const Layout& layout, std::vector<TensorContent> contents, Task& task);

/// For a checkpoint that is too damaged to open.
Finding unreadableCheckpoint(std::string reason);
bool hasError(const std::vector<Finding>& findings);
/// The most severe first; equals keep their order.
void rankFindings(std::vector<Finding>& findings);
/// A model full of NaN would bury every other finding, so all but the first few of a kind become one.
std::vector<Finding> condensed(std::vector<Finding> findings);
/// What the reader wants said of any result from this checkpoint, such as that a newer one lies beside it.
std::vector<Finding> warningsOf(const Layout& layout);
/// For a list of checkpoints, which shows the newer ones itself.
void dropNewerCheckpointWarning(std::vector<Finding>& findings);

} // namespace shardscope
