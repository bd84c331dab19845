#include "engine/formats/consolidated/pretrained_names.h"

#include "engine/formats/common/target_builder.h"
#include "engine/formats/consolidated/adapter_folder.h"
#include "engine/models/model.h"
#include "engine/models/model_check.h"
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

void refuseNamesOfOtherFrameworks(const std::vector<std::string>& names) {
    static const RE2 foreign(R"(^(\d+|tied_modules)\.|\.deepspeed_moe\.|\.self_attention\.linear_)");
    const auto found =
        std::ranges::find_if(names, [&](const std::string& name) { return RE2::PartialMatch(name, foreign); });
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
    m_isAdapter = areOfPeft(names, files);
    if (m_isAdapter || !hasConfig)
        return;
    if (!config.find("auto_map"))
        refuseNamesOfOtherFrameworks(names);
    m_family = familyOf(config["model_type"].string());
    const std::optional<ModelSpec> spec = readModel(path->second).spec;
    for (const Tie& tie : spec ? spec->ties : std::vector<Tie>())
        for (const Tensor* tensor : tensors)
            if (tie.holds && !tensor->aliases.empty() && of(tensor->name) == m_family->savedNameOf(tie.source))
                std::ranges::copy_if(
                    tensor->aliases, std::inserter(m_tiedNames, m_tiedNames.end()),
                    [&](const std::string& alias) { return of(alias) == m_family->savedNameOf(tie.name); });
}

std::string PretrainedNames::unwrapped(const std::string& name) const {
    return m_unwraps ? withoutWrappers(name) : name;
}

bool PretrainedNames::keeps(const std::string& name) const {
    return (m_prefix.empty() || unwrapped(name).starts_with(m_prefix)) && !m_tiedNames.contains(name);
}

std::string PretrainedNames::of(const std::string& own) const {
    std::string name = unwrapped(own);
    if (name.starts_with(m_prefix))
        name.erase(0, m_prefix.size());
    if (m_isAdapter)
        return nameInAdapterFile(std::move(name));
    return m_family ? m_family->savedNameOf(std::move(name)) : name;
}

std::vector<ExpertPart> PretrainedNames::expertsIn(const std::string& own, const Shape& shape) const {
    return m_family ? m_family->expertsIn(of(own), shape) : std::vector<ExpertPart>();
}

std::string configFor(TargetBuilder& builder, std::string config) {
    for (Finding& finding : checkAgainstModel(builder.source, true).findings) {
        if (finding.code == "untied_weights") {
            static const RE2 entry(R"re(("tie_word_embeddings"\s*:\s*)true)re");
            RE2::GlobalReplace(&config, entry, R"(\1false)");
            if (builder.source.model->config["tie_word_embeddings"].isNull())
                config.insert(config.find('{') + 1, "\n  \"tie_word_embeddings\": false,");
            builder.warn(finding.message + ", so the folder's config sets tie_word_embeddings to false");
        } else if (finding.severity == Severity::Error && !builder.merge.write.allowLoss) {
            finding.advice += " With --allow-loss, the folder is written as it is.";
            builder.target.obstacles.push_back(std::move(finding));
        } else {
            builder.warn(finding.message);
        }
    }
    return config;
}

} // namespace shardscope::consolidated
