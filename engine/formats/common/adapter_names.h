#pragma once

// PEFT wraps a model and some of its modules, and saves an adapter without the name that it has in the model.

#include <optional>
#include <string>

namespace shardscope {

/// PeftModel puts this before the names of the model.
inline constexpr std::string_view peftPrefix = "base_model.model.";

/// Where a tensor of an adapter lies in the model.
struct AdapterPart {
    /// The adapter changes or replaces this module of the base model.
    std::string module;
    /// This reads like "lora_A" or "modules_to_save".
    std::string kind;
    /// The adapter's name, such as "default", is empty if the tensor is named as PEFT saves it.
    std::string adapter;
    /// The module's own tensors have moved into this submodule, such as ".base_layer".
    std::string_view wrapper;
};

/// Returns nothing for a tensor of the base model. A saved copy of an entire module is named like one.
std::optional<AdapterPart> adapterPartOf(const std::string& name);

/// Gives the name that `get_peft_model_state_dict` has for a tensor of the model.
std::string savedAdapterName(std::string name);

/// Gives the name that a tensor had before PEFT wrapped its module.
std::string withoutAdapterWrappers(std::string name);

} // namespace shardscope
