#include "engine/formats/ranks/llama_params.h"

#include "engine/models/family.h"
#include "engine/models/split_rules.h"

#include <algorithm>

namespace shardscope::ranks {

LlamaParams::LlamaParams(const Json& file) : json(file["model"].isObject() ? file["model"] : file) {
    const auto size = [&](std::string_view key, std::optional<Index> fallback = {}) {
        if (json[key].isNull() && fallback)
            return *fallback;
        if (!json[key].isInteger() || json[key].integer() < 1 || json[key].integer() > 1 << 20)
            refuse("its '{}' is not a size from 1 to 1,048,576", key);
        return json[key].integer();
    };
    width = size("dim");
    layers = size("n_layers");
    heads = size("n_heads");
    keyHeads = size("n_kv_heads", heads);
    headWidth = size("head_dim", width / heads);
}

int LlamaParams::usualEmbeddingAxis(Index vocabulary) const {
    const bool hasNewBase = json["rope_theta"].isNumber() && json["rope_theta"].number() == 500'000;
    return vocabulary >= 100'000 || hasNewBase || json.find("use_scaled_rope") ? 0 : 1;
}

py::Value LlamaParams::ruleSettings(int embeddingAxis) const {
    const auto family = std::ranges::find(families(), "Llama with Meta's names", &Family::name);
    return py::makeDict({{"num_attention_heads", heads},
                         {"num_key_value_heads", keyHeads},
                         {"embedding_axis", embeddingAxis},
                         {std::string(storedRulesKey), toText(family->ruleFile)}});
}

std::vector<std::string> LlamaParams::faultsOf(const std::function<const Tensor*(const std::string&)>& find) const {
    constexpr std::size_t mostFaults = 100;
    std::vector<std::string> faults;
    // A size of 0 stands for any.
    const auto check = [&](const std::string& name, const Shape& shape) {
        const Tensor* tensor = find(name);
        const auto fits = [](Index found, Index wanted) { return wanted == 0 || found == wanted; };
        if (!tensor)
            faults.push_back(name + " is missing");
        else if (!std::ranges::equal(tensor->shape, shape, fits))
            faults.push_back(fmt::format("{} has the shape {}", name, formatShape(tensor->shape)));
    };
    const Index vocabulary = json["vocab_size"].isInteger() ? std::max<Index>(json["vocab_size"].integer(), 0) : 0;
    check(std::string(llamaEmbedding), {vocabulary, width});
    for (Index layer = 0; layer < layers && faults.size() < mostFaults; ++layer) {
        const std::string prefix = fmt::format("layers.{}.attention.", layer);
        check(prefix + "wq.weight", {heads * headWidth, width});
        check(prefix + "wk.weight", {keyHeads * headWidth, width});
        check(prefix + "wv.weight", {keyHeads * headWidth, width});
        check(prefix + "wo.weight", {width, heads * headWidth});
    }
    return faults;
}

} // namespace shardscope::ranks
