#pragma once

// This covers PyTorch's distributed checkpoint (DCP).

#include "engine/formats/common/format.h"

namespace shardscope::dcp {

inline constexpr std::string_view metadataFile = ".metadata";

/// Where a value lies in the nested state dict: strings for dicts, numbers for lists.
using Path = py::List;
/// Returns the flat key that DCP gives the path.
std::string keyOf(const Path& path);

/// Lightning keeps all but the model and the optimizers in this file, beside the shards.
inline constexpr std::string_view sideFile = "meta.pt";

struct OptimizerPlace {
    Path path{"optimizer"};
    /// Its dict has one level, with hyperparameters for each parameter.
    bool isFlat = false;
};

/// Where the source kept things, so that the run which saved it finds them again.
struct Details : FormatDetails {
    Path model{"model"};
    /// The model's chunks are listed under this path too, for a loader that looks there.
    std::optional<Path> modelTwin;
    std::vector<OptimizerPlace> optimizers{1};
    /// This gives each group's index in `optimizers`, and is not needed if there is only one.
    std::vector<std::size_t> optimizerOfGroup;
    /// A group that was saved by number has its members' numbers here, and any other has none.
    std::vector<py::List> numbersOfGroup;
    /// This maps a parameter to the `param_names` of its group, if the optimizer recorded them.
    std::map<std::string, py::Value> recordedNames;
    /// The model and the optimizer each have a folder, as Accelerate saves FSDP's state.
    bool isInTwoFolders = false;
    std::string schedulerKey = "lr_scheduler";
    /// This maps the names of sharded tensors outside the model, such as an average of its weights, to their paths.
    std::map<std::string, Path> outside;
    /// If there is a side file, it holds these of the user's keys.
    std::optional<std::set<std::string>> sideKeys;
    /// Ranks that save without collectives can each have their own value for a key. This lists them by rank.
    std::map<std::string, py::List> ownValues;
};

inline constexpr std::string_view ownValuesFinding = "values_differ_by_rank";

/// Cuts the first axis as FSDP does. The ranks that would get nothing have no box.
std::vector<Box> rowsByRank(const Shape& shape, int ranks);
/// Gives each group's optimizer. Refuses groups that no longer tell which of several optimizers they belong to.
std::vector<std::size_t> optimizersOfGroups(const Layout& source, const std::vector<std::size_t>& saved);

/// Makes the source keep its state under the keys that the example has.
void takeKeysOf(const Layout& example, Layout& source);

bool recognises(const Listing& listing);
void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

} // namespace shardscope::dcp
