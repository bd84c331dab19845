#include "engine/formats/consolidated/pretrained_names.h"

#include "engine/support/text.h"

#include <re2/re2.h>

#include <set>

namespace shardscope::consolidated {
namespace {

std::string firstPartOf(std::string_view name) {
    const std::size_t dot = name.find('.');
    return std::string(dot == std::string_view::npos ? "" : name.substr(0, dot + 1));
}

/// Tells whether a name starts as those of a transformers model with a head do.
bool startsAsModel(std::string_view name) {
    static const RE2 root(
        R"(^(model|transformer|gpt_neox|bert|roberta|distilbert|deberta|electra|albert|vit|)"
        R"(wav2vec2|shared|lm_head|embed_out|language_model|embed_tokens|wte|embeddings|base_model)\.)");
    return RE2::PartialMatch(re2::StringPiece(name.data(), name.size()), root);
}

/// Returns the attribute of a Lightning module that holds the model, or nothing if no name shows one.
std::string attributeOfModel(const std::vector<std::string>& names, const std::string& prefix, bool hasConfig) {
    std::set<std::string> all;
    std::set<std::string> models;
    for (const std::string& name : names) {
        const std::string first = firstPartOf(std::string_view(name).substr(prefix.size()));
        all.insert(first);
        if (startsAsModel(std::string_view(name).substr(prefix.size() + first.size())))
            models.insert(first);
    }
    if (all.size() == 1 && (hasConfig || !models.empty()))
        return *all.begin();
    if (models.size() > 1 && !models.contains("model."))
        refuse("the Lightning module holds several models ({}), and a folder takes one; x.safetensors keeps them all",
               join({models.begin(), models.end()}, ", "));
    return models.empty() ? "" : models.contains("model.") ? "model." : *models.begin();
}

/// Outside Lightning, a prefix is someone's wrapper only if an entire model with its head follows it.
bool isWrapper(const std::vector<std::string>& names, const std::string& prefix) {
    static const RE2 root(R"(^(model|transformer|gpt_neox|bert|roberta|lm_head|embed_out)\.)");
    const auto hasPrefix = [&](const std::string& name) { return name.starts_with(prefix); };
    const auto isOfModel = [&](const std::string& name) { return RE2::PartialMatch(name.substr(prefix.size()), root); };
    return !prefix.ends_with("base_model.") && std::ranges::all_of(names, hasPrefix) &&
           std::ranges::any_of(names, isOfModel);
}

bool isOfAdapter(const std::string& name) {
    static const RE2 part(R"(\.(lora_\w+|modules_to_save)(\.|$))");
    return RE2::PartialMatch(name, part);
}

void refuseNamesOfOtherFrameworks(const Layout& source, const std::vector<std::string>& names) {
    static const RE2 foreign(R"(^(\d+|tied_modules)\.|\.deepspeed_moe\.)");
    const auto found = std::ranges::find_if(names, [&](const std::string& name) {
        return source.format == "megatron" || RE2::PartialMatch(name, foreign);
    });
    if (found != names.end())
        refuse("transformers knows no name such as {}, and would fill the model of the config.json beside the source "
               "with random weights. Merge to x.safetensors, which keeps the checkpoint's own names",
               *found);
}

} // namespace

PretrainedNames::PretrainedNames(const Layout& source, const std::vector<const Tensor*>& tensors,
                                 const ModelFiles& files)
    : m_unwraps(true) {
    std::vector<std::string> names;
    for (const Tensor* tensor : tensors)
        names.push_back(unwrapped(tensor->name));
    const auto allStartWith = [&](const std::string& prefix) {
        return std::ranges::all_of(names, [&](const std::string& name) { return name.starts_with(prefix); });
    };
    while (!names.empty() && allStartWith(m_prefix + "module."))
        m_prefix += "module.";
    const auto path = files.find("config.json");
    const Json config = path == files.end() ? Json() : path->second.readJson();
    const bool hasConfig = config["model_type"].isString();
    if (source.state.other.find("pytorch-lightning_version"))
        m_prefix += attributeOfModel(names, m_prefix, hasConfig);
    else if (const std::string first = names.empty() ? "" : firstPartOf(names.front().substr(m_prefix.size()));
             !first.empty() && !config.find("auto_map") && isWrapper(names, m_prefix + first))
        m_prefix += first;
    std::erase_if(names, [&](const std::string& name) { return !name.starts_with(m_prefix); });
    for (std::string& name : names)
        name.erase(0, m_prefix.size());
    findAdapter(names, files);
    if (!hasConfig || config.find("auto_map"))
        return;
    refuseNamesOfOtherFrameworks(source, names);
    if (const Family* family = familyOf(config["model_type"].string()))
        m_experts = family->savedExperts;
}

void PretrainedNames::findAdapter(const std::vector<std::string>& names, const ModelFiles& files) {
    const auto isOfPeft = [](const std::string& name) { return name.starts_with("base_model.model."); };
    const auto isOfBase = [](const std::string& name) { return name.find(".base_layer.") != std::string::npos; };
    if (std::ranges::none_of(names, isOfPeft))
        return;
    if (const auto base = std::ranges::find_if(names, isOfBase);
        base != names.end() && std::ranges::any_of(names, isOfAdapter))
        refuse("this is a PEFT model with its base weights, such as {}, which transformers does not find under these "
               "names. Give --trainable-only for the adapter, or merge to x.safetensors, which keeps them all",
               *base);
    if (!files.contains("adapter_config.json"))
        refuse("this is a PEFT adapter, and its folder would not load without an adapter_config.json. Put that file "
               "beside the source, or merge to x.safetensors");
    m_isAdapter = true;
}

std::string PretrainedNames::unwrapped(std::string name) const {
    // These are what torch.compile, activation checkpointing, FSDP and Lightning add, at any depth.
    for (const std::string_view wrapper :
         {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_forward_module."})
        for (std::size_t at = m_unwraps ? name.find(wrapper) : name.npos; at != name.npos; at = name.find(wrapper, at))
            at == 0 || name[at - 1] == '.' ? void(name.erase(at, wrapper.size())) : void(++at);
    return name;
}

bool PretrainedNames::keeps(const std::string& name) const {
    return m_prefix.empty() || unwrapped(name).starts_with(m_prefix);
}

std::string PretrainedNames::of(const std::string& own) const {
    std::string name = unwrapped(own);
    if (name.starts_with(m_prefix))
        name.erase(0, m_prefix.size());
    if (m_isAdapter) {
        // PEFT saves an adapter without the name that it has in the model.
        static const RE2 magnitude(R"((\.lora_magnitude_vector)\.default\.weight$)");
        static const RE2 adapter(R"((\.lora_\w+)\.default\b|\.modules_to_save\.default\b)");
        RE2::Replace(&name, magnitude, R"(\1)");
        RE2::Replace(&name, adapter, R"(\1)");
    }
    static const RE2 router(R"(\.mlp\.gate\.weight$)");
    if (m_experts)
        RE2::Replace(&name, router, "." + m_experts->module + ".gate.weight");
    return name;
}

std::vector<ExpertPart> PretrainedNames::expertsIn(const std::string& own, const Shape& shape) const {
    static const RE2 fused(R"((.*)\.mlp\.experts\.(gate_up|down)_proj)");
    std::string layer;
    std::string kind;
    if (!m_experts || shape.size() != 3 || !RE2::FullMatch(of(own), fused, &layer, &kind))
        return {};
    const std::vector<std::string>& matrices = kind == "down" ? m_experts->down : m_experts->gateUp;
    const Index rows = shape[1] / std::ssize(matrices);
    if (rows * std::ssize(matrices) != shape[1] || shape[0] > maxTensors)
        refuse("{} has the shape {}, which is not that of stacked experts", own, formatShape(shape));
    std::vector<ExpertPart> parts;
    for (Index expert = 0; expert < shape[0]; ++expert)
        for (Index matrix = 0; matrix < std::ssize(matrices); ++matrix)
            parts.push_back(
                {fmt::format("{}.{}.experts.{}.{}.weight", layer, m_experts->module, expert, matrices[matrix]),
                 {{expert, matrix * rows, 0}, {1, rows, shape[2]}}});
    return parts;
}

} // namespace shardscope::consolidated
