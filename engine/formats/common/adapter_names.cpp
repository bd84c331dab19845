#include "engine/formats/common/adapter_names.h"

#include "engine/models/parameter_names.h"

#include <re2/re2.h>

namespace shardscope {

std::optional<AdapterPart> adapterPartOf(const std::string& name) {
    static const RE2 pattern(R"((.*?)\.(lora_(?:[AB]|embedding_[AB]|magnitude_vector)|modules_to_save|)"
                             R"(token_adapter\.trainable_tokens_delta)(?:\.([^.]+)(\..+)?)?)");
    AdapterPart part;
    std::string rest;
    // Most names are the base model's, and a search is much faster than the pattern.
    const auto has = [&](std::string_view text) { return name.find(text) != std::string::npos; };
    if (!(has(".lora_") || has(".modules_to_save.") || has(".token_adapter.")) ||
        !RE2::FullMatch(name, pattern, &part.module, &part.kind, &part.adapter, &rest))
        return std::nullopt;
    if (rest.empty() && (part.adapter == "weight" || part.adapter == "bias"))
        part.adapter.clear();
    part.wrapper = part.kind == "modules_to_save"   ? ".original_module"
                   : part.kind.starts_with("lora_") ? ".base_layer"
                                                    : ".token_adapter.base_layer";
    return part;
}

std::string savedAdapterName(std::string name) {
    const std::optional<AdapterPart> part = adapterPartOf(name);
    if (!part || part->adapter.empty())
        return name;
    const std::string rest = name.substr(part->module.size() + part->kind.size() + part->adapter.size() + 2);
    if (part->kind == "modules_to_save")
        return part->module + rest;
    // DoRA's magnitude was once a parameter and not a module, and is still saved so.
    return part->module + '.' + part->kind + (part->kind == "lora_magnitude_vector" ? "" : rest);
}

std::string withoutAdapterWrappers(std::string name) {
    constexpr std::string_view tokens = ".token_adapter";
    if (const std::size_t at = name.find(std::string(tokens) + ".base_layer."); at != std::string::npos)
        name.erase(at, tokens.size());
    return baseNameOf(std::move(name)).name;
}

} // namespace shardscope
