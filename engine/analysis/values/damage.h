#pragma once

// These functions read what is left of a checkpoint that may be damaged.

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope {

/// Runs `read`. A damaged checkpoint is expected to have unreadable values, so its error is returned instead of thrown.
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
    /// These count the contents whose copies were compared, and those with a copy that cannot be read.
    Index compared = 0;
    Index unreadable = 0;
};

/// Compares the copies of those contents that should have equal ones.
ReplicaReport checkReplicas(const Layout& layout, std::vector<TensorContent> contents, Task& task);

/// Makes the finding for a checkpoint that is too damaged to open.
Finding unreadableCheckpoint(std::string reason);
bool hasError(const std::vector<Finding>& findings);
/// Puts the most severe first. Equals keep their order.
void rankFindings(std::vector<Finding>& findings);
/// A model full of NaN would bury every other finding, so all but the first few of a kind become one.
std::vector<Finding> condensed(std::vector<Finding> findings);
/// Returns the warnings that belong with any result from this checkpoint, such as that a newer one lies beside it.
std::vector<Finding> warningsOf(const Layout& layout);
/// A list of checkpoints shows the newer ones itself, and so needs no such warning.
void dropNewerCheckpointWarning(std::vector<Finding>& findings);

struct OwnedRange {
    int rank = 0;
    Range range;
};

/// Cuts a range of the flattened tensor by the rank whose file holds it in the first replica, in ascending order.
std::vector<OwnedRange> ownersOf(const Layout& layout, const Tensor& tensor, const Content& content, Range range);

/// Sets the finding's tensor, role and elements, and the file and rank that hold the element `at`.
void locate(Finding& finding, const Layout& layout, const Tensor& tensor, const Content& content, Range elements,
            Index at, std::size_t replica = 0);

} // namespace shardscope
