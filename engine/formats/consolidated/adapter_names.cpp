#include "engine/formats/consolidated/adapter_names.h"

#include <re2/re2.h>

namespace shardscope::consolidated {

bool areOfPeft(const std::vector<std::string>& names) {
    return std::ranges::any_of(names, [](const std::string& name) { return name.starts_with("base_model.model."); });
}

std::string savedAdapterName(std::string name) {
    static const RE2 magnitude(R"((\.lora_magnitude_vector)\.default\.weight$)");
    static const RE2 adapter(R"((\.lora_\w+)\.default\b|\.modules_to_save\.default\b)");
    RE2::Replace(&name, magnitude, R"(\1)");
    RE2::Replace(&name, adapter, R"(\1)");
    return name;
}

void requireAdapter(const std::vector<std::string>& names, const ModelFiles& files) {
    static const RE2 part(R"(\.(lora_\w+|modules_to_save)(\.|$))");
    const auto isOfAdapter = [](const std::string& name) { return RE2::PartialMatch(name, part); };
    const auto isOfBase = [](const std::string& name) { return name.find(".base_layer.") != std::string::npos; };
    if (const auto base = std::ranges::find_if(names, isOfBase);
        base != names.end() && std::ranges::any_of(names, isOfAdapter))
        refuse("this is a PEFT model with its base weights, such as {}, which transformers does not find under these "
               "names. Give --trainable-only for the adapter, or merge to x.safetensors, which keeps them all",
               *base);
    if (!files.contains("adapter_config.json"))
        refuse("this is a PEFT adapter, and its folder would not load without an adapter_config.json. Put that file "
               "beside the source, or merge to x.safetensors");
}

} // namespace shardscope::consolidated
