#pragma once

// Writers share these functions to turn one optimizer's state into another's.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Returns the type in the checkpoint's DeepSpeed config in lower case, or nothing if there is none.
std::string optimizerTypeOf(const Layout& source);

/// One `--set`: "lr=1e-5", "betas=0.9,0.95", "group.1.weight_decay=0" or "step=1000".
struct Setting {
    std::optional<Index> group;
    std::string key;
    py::Value value;
};
Setting parseSetting(const std::string& text);

/// Applies each `--set` that waits for a source's groups to get hyperparameters, if it is for this group.
py::Value withSettings(py::Value hyperparameters, const Layout& source, std::size_t group);

/// Returns the group's saved hyperparameters. A source without any gets those of its DeepSpeed config, and then those
/// of `--set`. Nothing is made up, so the result can lack some.
py::Value hyperparametersOf(const TargetBuilder& builder, const py::Value& saved, std::size_t group);

/// Adds what a group of PyTorch's Adam has beyond the hyperparameters. DCP refuses a checkpoint that lacks such a key.
py::Value withTorchAdamKeys(py::Value hyperparameters, bool isDecoupled);

/// Reports the hyperparameters that are not known. Some loaders replace the run's own with the saved ones.
std::optional<Finding> unknownHyperparameters(const py::Value& saved, const py::Value& completed);

/// Returns the tensor's `step` and the like, or its group's step. Tensors among them are copies: PyTorch counts in
/// place, and would count twice in one that two parameters share.
py::Value scalarStateOf(const Layout& source, const Tensor& tensor);

} // namespace shardscope
