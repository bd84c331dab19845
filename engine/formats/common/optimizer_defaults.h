#pragma once

// What writers share in turning one optimizer's state into another's.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// In lower case, from a DeepSpeed config in the checkpoint; empty if there is none.
std::string optimizerTypeOf(const Layout& source);

/// The group's saved hyperparameters. A source without any gets those of its DeepSpeed config, and then those of
/// `--set`. Nothing is made up, so the result can lack some.
py::Value hyperparametersOf(const TargetBuilder& builder, const py::Value& saved, std::size_t group);

/// Refuses a `--set` that is malformed, or that the output would not use.
void checkGivenHyperparameters(const Layout& source, const ReshapeRequest& options);

/// For loaders that replace the job's hyperparameters with the saved ones: says which of them are not known.
std::optional<Finding> unknownHyperparameters(const py::Value& saved, const py::Value& completed);

/// The tensor's `step` and the like, or its group's step. Tensors among them are copies: PyTorch counts in place, and
/// would count twice in one that two parameters share.
py::Value scalarStateOf(const Layout& source, const Tensor& tensor);

} // namespace shardscope
