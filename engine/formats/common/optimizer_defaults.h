#pragma once

// Writers share these functions to turn one optimizer's state into another's.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Returns the type in the checkpoint's DeepSpeed config in lower case, or nothing if there is none.
std::string optimizerTypeOf(const Layout& source);

/// Applies each `--set` that is for all groups, and then each that is for this one.
py::Value withSettings(py::Value hyperparameters, const std::vector<std::string>& settings, std::size_t group);

/// Returns the group's saved hyperparameters. A source without any gets those of its DeepSpeed config, and then those
/// of `--set`. Nothing is made up, so the result can lack some.
py::Value hyperparametersOf(const TargetBuilder& builder, const py::Value& saved, std::size_t group);

/// Refuses a `--set` that is malformed, or that the output would not use.
void checkGivenHyperparameters(const Layout& source, const ReshapeRequest& options);

/// Reports the hyperparameters that are not known. Some loaders replace the run's own with the saved ones.
std::optional<Finding> unknownHyperparameters(const py::Value& saved, const py::Value& completed);

/// Returns the tensor's `step` and the like, or its group's step. Tensors among them are copies: PyTorch counts in
/// place, and would count twice in one that two parameters share.
py::Value scalarStateOf(const Layout& source, const Tensor& tensor);

} // namespace shardscope
