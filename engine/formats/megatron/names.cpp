#include "engine/formats/megatron/names.h"

#include "engine/formats/megatron/megatron.h"
#include "engine/support/text.h"

namespace shardscope::megatron {
namespace {

constexpr std::string_view localExperts = "local_experts.";

/// Takes the text up to the word, and the number after it, from the start of `rest`.
std::optional<Index> takeNumberAfter(std::string_view word, std::string_view& rest, std::string& before) {
    const std::size_t at = rest.find(word);
    const std::size_t end = at == rest.npos ? at : rest.find('.', at + word.size());
    const std::optional<Index> number =
        end == rest.npos ? std::nullopt : parseIndex(rest.substr(at + word.size(), end - at - word.size()));
    if (number) {
        before = rest.substr(0, at);
        rest.remove_prefix(end + 1);
    }
    return number;
}

void replaceStart(std::string& text, std::string_view start, std::string_view replacement) {
    if (text.starts_with(start))
        text.replace(0, start.size(), replacement);
}

std::optional<Index> positionIn(std::initializer_list<std::string_view> names, std::string_view name) {
    const auto* found = std::ranges::find(names, name);
    return found == names.end() ? std::nullopt : std::optional(found - names.begin());
}

} // namespace

const Family& coreFamily() {
    static const Family& family = familyNamed("Megatron core");
    return family;
}

std::string plainNameOf(const std::string& name) {
    return name.find(".layer_norm_") == std::string::npos ? name : coreFamily().plainNameOf(name);
}

bool isVocabulary(std::string_view name) {
    return name == embeddingName || name == headName;
}

bool isBuffer(std::string_view name) {
    return name.ends_with("router.expert_bias") || name.ends_with("inv_freq");
}

bool hasOwnNames(const Layout& layout) {
    return std::ranges::any_of(layout.tensors, [](const Tensor& tensor) {
        return tensor.name.find(".self_attention.linear_") != std::string::npos;
    });
}

NumberedName NumberedName::of(std::string_view name) {
    NumberedName parsed;
    if ((parsed.layer = takeNumberAfter("layers.", name, parsed.stack)))
        parsed.stack += "layers.";
    parsed.expert = takeNumberAfter(localExperts, name, parsed.experts);
    parsed.rest = name;
    return parsed;
}

std::string NumberedName::text() const {
    return (layer ? fmt::format("{}{}.", stack, *layer) : "") +
           (expert ? fmt::format("{}{}{}.", experts, localExperts, *expert) : "") + rest;
}

Speller::Speller(const std::vector<const Tensor*>& tensors) {
    for (const Tensor* tensor : tensors) {
        m_hasLatents = m_hasLatents || tensor->name.ends_with(".linear_kv_up_proj.weight");
        if (tensor->name.starts_with(decoderLayers) && tensor->name.ends_with(".mlp.router.weight"))
            m_layersWithExperts.insert(NumberedName::of(tensor->name).layer.value_or(-1));
    }
}

std::string Speller::nameIn(const LayerImpl& impl, const std::string& name) const {
    if (!name.starts_with(decoderLayers) || name.find("norm") == std::string::npos)
        return name;
    NumberedName parsed = NumberedName::of(plainNameOf(name));
    if (!impl.isTransformerEngine || !parsed.layer)
        return parsed.text();
    if (m_hasLatents) {
        replaceStart(parsed.rest, "self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_");
        replaceStart(parsed.rest, "self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_");
    } else {
        replaceStart(parsed.rest, "input_layernorm.", "self_attention.linear_qkv.layer_norm_");
    }
    if (!m_layersWithExperts.contains(*parsed.layer))
        replaceStart(parsed.rest, "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_");
    return parsed.text();
}

std::string Speller::localDistNameOf(const std::string& name) const {
    return Speller({}).nameIn({.isTransformerEngine = !m_hasLatents}, name);
}

std::string keyOnRank(const std::string& name, const LayerImpl& impl, Index firstLayer, Index firstExpert) {
    NumberedName parsed = NumberedName::of(name);
    if (parsed.layer)
        *parsed.layer -= firstLayer;
    if (parsed.expert)
        *parsed.expert -= firstExpert;
    if (parsed.expert && impl.groupsExperts)
        parsed.rest = fmt::format("{}{}{}", parsed.experts, parsed.rest, *std::exchange(parsed.expert, std::nullopt));
    return parsed.text();
}

std::optional<std::array<Index, 6>> placeInModel(const std::string& name, const LayerImpl& impl) {
    const NumberedName parsed = NumberedName::of(name);
    const std::size_t dot = parsed.rest.rfind('.');
    const std::string module = parsed.experts + parsed.rest.substr(0, dot);
    const std::optional<Index> section = positionIn({"embedding.word_embeddings", "embedding.position_embeddings",
                                                     decoderLayers, "decoder.final_layernorm", "output_layer"},
                                                    parsed.layer ? parsed.stack : module);
    const std::optional<Index> inLayer = positionIn(
        {"input_layernorm", "self_attention.linear_proj", "self_attention.linear_qkv", "self_attention.linear_q_proj",
         "self_attention.linear_q_down_proj", "self_attention.linear_q_up_proj", "self_attention.linear_kv_down_proj",
         "self_attention.linear_kv_up_proj", "self_attention.q_layernorm", "self_attention.k_layernorm",
         "self_attention.kv_layernorm", "pre_mlp_layernorm", "mlp.router", "mlp.experts.", "mlp.shared_experts",
         "mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2", "mlp.linear_fc1", "mlp.linear_fc2"},
        parsed.expert ? parsed.experts : module);
    const std::optional<Index> leaf =
        positionIn({"layer_norm_weight", "layer_norm_bias", "weight", "bias", "expert_bias", "gate_weight"},
                   std::string_view(parsed.rest).substr(dot + 1));
    if (!section || !leaf || (parsed.layer && !inLayer))
        return std::nullopt;
    const Index expert = parsed.expert.value_or(0);
    const Index inExpert = (parsed.rest.starts_with("linear_fc2") ? 8 : 0) + *leaf;
    return std::array<Index, 6>{
        *section, parsed.layer.value_or(0), inLayer.value_or(0), impl.groupsExperts ? 0 : expert, inExpert, expert};
}

} // namespace shardscope::megatron
