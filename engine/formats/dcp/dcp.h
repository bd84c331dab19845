#pragma once

// This covers PyTorch's distributed checkpoint (DCP), and Megatron's torch_dist, which is built on it.

#include "engine/formats/common/format.h"

namespace shardscope::dcp {

inline constexpr std::string_view metadataFile = ".metadata";

/// Where a value lies in the nested state dict: strings for dicts, numbers for lists.
using Path = py::List;
/// Returns the flat key that DCP gives the path.
std::string keyOf(const Path& path);

/// Where the source kept things, so that the run which saved it finds them again.
struct Details : FormatDetails {
    Path model{"model"};
    Path optimizer{"optimizer"};
    /// The optimizer's dict has one level, with hyperparameters for each parameter.
    bool isOptimizerFlat = false;
    /// The model and the optimizer each have a folder, as Accelerate saves FSDP's state.
    bool isInTwoFolders = false;
    std::string schedulerKey = "lr_scheduler";
    /// This maps the names of sharded tensors outside the model, such as an average of its weights, to their paths.
    std::map<std::string, Path> outside;
};

bool recognises(const Listing& listing);
bool recognisesMegatron(const Listing& listing);
void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

} // namespace shardscope::dcp
