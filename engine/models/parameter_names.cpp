#include "engine/models/parameter_names.h"

#include <array>

namespace shardscope {

std::string withoutWrappers(std::string name) {
    for (const std::string_view wrapper :
         {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_forward_module."})
        for (std::size_t at = name.find(wrapper); at != name.npos; at = name.find(wrapper, at))
            at == 0 || name[at - 1] == '.' ? void(name.erase(at, wrapper.size())) : void(++at);
    return name;
}

BaseName baseNameOf(std::string name) {
    constexpr std::array<std::string_view, 6> parts{
        ".lora_A", ".lora_B", ".lora_embedding_A", ".lora_embedding_B", ".lora_magnitude_vector", ".modules_to_save."};
    for (std::size_t part = 0; part < parts.size(); ++part)
        if (const std::size_t at = name.find(parts[part]); at != name.npos)
            return {name.substr(0, at) + ".weight", static_cast<int>(part) + 1};
    for (const std::string_view wrapper : {".base_layer.", ".original_module."})
        for (std::size_t at = name.find(wrapper); at != name.npos; at = name.find(wrapper))
            name.erase(at, wrapper.size() - 1);
    return {std::move(name)};
}

} // namespace shardscope
