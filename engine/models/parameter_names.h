#pragma once

// Wrappers and adapters change the names of a model's parameters.

#include <optional>
#include <string>

namespace shardscope {

/// Removes what torch.compile, activation checkpointing, FSDP and Lightning add to a name, at any depth.
std::string withoutWrappers(std::string name);

/// What a name in a PEFT model has to do with the base model.
struct BaseName {
    /// This is the base model's parameter itself, or the weight of the module that the adapter's tensor belongs to.
    std::string name;
    /// The base model's own parameter has 0. An adapter's tensors follow it, and are registered in this order.
    int place = 0;
};
BaseName baseNameOf(std::string name);

} // namespace shardscope
