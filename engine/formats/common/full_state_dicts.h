#pragma once

// Several writers put full tensors in a torch.save file, as the state dicts of a module and of an optimizer have them.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Returns the module's state dict, with the best weights of every tensor in slots of the file.
py::Value addModuleStateDict(TargetBuilder& builder, FileId file);

/// Returns one parameter's entry in an optimizer's `state`, with its moments in slots of the file.
py::Value addParameterState(TargetBuilder& builder, FileId file, const Tensor& tensor);

/// Returns the tensor's scalar state with its step as a tensor, which is all that FSDP and DCP take.
py::Items torchScalarsOf(const Layout& source, const Tensor& tensor);

/// Adds an optimizer's state dict, whose keys are names or positions. PyTorch keeps a group's list of names without
/// using it, so later checkpoints of the run have it too.
py::Value addOptimizerStateDict(TargetBuilder& builder, FileId file, bool isByName, bool listsNames);

} // namespace shardscope
