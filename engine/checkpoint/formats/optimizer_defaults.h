#pragma once

// What writers share in turning one optimizer's state into another's.

#include "engine/checkpoint/formats/target_builder.h"

namespace shardscope {

/// In lower case, from a DeepSpeed config in the checkpoint; empty if there is none.
std::string optimizerTypeOf(const Layout& source);

/// Saved hyperparameters replace the loading job's, so a source without any gets its config's or Adam's, with a
/// warning.
py::Value completeHyperparameters(TargetBuilder& builder, const py::Value& saved);

/// The tensor's `step` and the like, or its group's step. Tensors among them are copies: PyTorch counts in place, and
/// would count twice in one that two parameters share.
py::Value scalarStateOf(const Layout& source, const Tensor& tensor);

} // namespace shardscope
