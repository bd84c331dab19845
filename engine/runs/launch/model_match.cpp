#include "engine/formats/open.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/tensor_reader.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/launch/preflight.h"
#include "engine/support/text.h"

#include <algorithm>
#include <array>
#include <set>

namespace shardscope {
namespace {

using Faults = std::vector<std::string>;

/// The heads decide how attention divides its weights.
Json headsOf(const ModelConfig& model) {
    if (model.family == ModelFamily::Gpt2)
        return Json::Object{{"n_head", model.heads}};
    return Json::Object{{"num_attention_heads", model.heads}, {"num_key_value_heads", model.keyValueHeads}};
}

/// Returns all that decides what the same weights compute, under the keys of a config.json.
Json architectureOf(const ModelConfig& model) {
    const bool gpt2 = model.family == ModelFamily::Gpt2;
    Json keys = headsOf(model);
    keys.set(gpt2 ? "activation_function" : "hidden_act", nameOf(model.activation));
    keys.set(gpt2 ? "layer_norm_epsilon" : "rms_norm_eps", model.normEpsilon);
    keys.set("rope_theta", model.ropeTheta);
    keys.set("rope_type", model.ropeScaling ? "llama3" : "default");
    if (const auto& scaling = model.ropeScaling) {
        keys.set("factor", scaling->factor);
        keys.set("low_freq_factor", scaling->lowFrequencyFactor);
        keys.set("high_freq_factor", scaling->highFrequencyFactor);
        keys.set("original_max_position_embeddings", scaling->originalPositions);
    }
    if (const Json& topK = model.huggingFace["num_experts_per_tok"]; topK.isInteger())
        keys.set("moe.top_k", topK);
    return keys;
}

void addDifferences(const Json& stored, const Json& wanted, Faults& faults) {
    for (const auto& [key, value] : wanted.object())
        if (const Json* other = stored.find(key); other && !(*other == value))
            faults.push_back(fmt::format("its {} is {}, not {}", key, toText(*other), toText(value)));
}

/// Matches the stored tensors with the parameters of a model.
class Claims {
public:
    Claims(const Layout& layout, const RunConfig& config)
        : spec(modelSpecOf(config)), m_layout(layout), m_byName(layout) {
        for (const ParameterSpec& parameter : spec.parameters) {
            const Tensor* tensor = find(parameter.name);
            for (const std::string& alias : parameter.aliases) {
                m_claimed.insert(find(alias));
                tensor = tensor ? tensor : find(alias);
            }
            if (tensor == nullptr)
                faults.push_back("it lacks " + parameter.name);
            else if (tensor->shape != parameter.shape)
                faults.push_back(fmt::format("its {} is {}, not {}", parameter.name, formatShape(tensor->shape),
                                             formatShape(parameter.shape)));
            m_claimed.insert(tensor);
        }
    }

    std::vector<const Tensor*> unclaimed() const {
        std::vector<const Tensor*> left;
        for (const Tensor& tensor : m_layout.tensors)
            if (!m_claimed.contains(&tensor) && tensor.kind != TensorKind::Nameless && tensor.bestWeights())
                left.push_back(&tensor);
        return left;
    }

    /// Compares only a sample, as the ranks compare all values when they load them.
    bool contradicts(const Tie& tie) const {
        const Tensor* tied = find(tie.name);
        const Tensor* source = find(tie.source);
        if (!tie.holds)
            return tied && tied == source;
        if (!tied || !source || tied == source || !tied->bestWeights() || !source->bestWeights())
            return false;
        if (tied->shape != source->shape)
            return true;
        SourceFiles files(m_layout);
        TensorReader reader(files);
        const auto sampleOf = [&](const Tensor& tensor) {
            std::vector<float> values(std::min<Index>(elementsOf(tensor.shape), 1 << 20));
            reader.read({tensor, *tensor.bestWeights()}, {0, std::ssize(values)}, values.data());
            return values;
        };
        return sampleOf(*tied) != sampleOf(*source);
    }

    const ModelSpec spec;
    Faults faults;

private:
    /// A base model's folder names its tensors without the prefix of the model with a head.
    const Tensor* find(const std::string& name) const {
        const Tensor* tensor = m_byName.find(name);
        return tensor != nullptr ? tensor : m_byName.find(name.substr(name.find('.') + 1));
    }

    const Layout& m_layout;
    TensorsByName m_byName;
    std::set<const Tensor*> m_claimed;
};

/// Our checkpoints have it among their files, and the Trainer's beside their tag folder.
std::optional<fs::path> folderWithModelConfig(const Layout& layout) {
    for (const Location& place : {layout.folder, layout.folder.parent()})
        if (const Location file = place / "config.json"; file.isFile() && file.readJson()["model_type"].isString())
            return place.string();
    return std::nullopt;
}

/// Older versions of transformers stored masks and rotations, which follow from the config.
bool isDerivedBuffer(std::string_view name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

/// A head for another task, such as a classifier's, is not part of the language model.
bool isInLanguageModel(std::string_view name) {
    return std::ranges::any_of(std::array{"transformer.", "model.", "h.", "layers.", "lm_head."},
                               [&](const char* prefix) { return name.starts_with(prefix); });
}

} // namespace

void requireSameModel(const Layout& layout, const RunConfig& config, std::vector<Finding>& findings) {
    // The ranks compare an external model, once they have built it.
    if (config.model.family == ModelFamily::External)
        return;
    const Claims claims(layout, config);
    Faults faults = claims.faults;
    for (const Tensor* tensor : claims.unclaimed())
        if (tensor->kind == TensorKind::Trainable)
            faults.push_back("the model lacks its " + tensor->name);
    for (const Tie& tie : claims.spec.ties)
        if (claims.contradicts(tie))
            faults.push_back(fmt::format("its {} is {}, not {}", tie.key, !tie.holds, tie.holds));
    const std::optional<fs::path> folder = folderWithModelConfig(layout);
    if (folder && faults.empty()) {
        const CheckedConfig saved = checkModelFolder(*folder);
        for (const Finding& finding : saved.findings)
            if (finding.severity == Severity::Error)
                faults.push_back("in its config.json, " + finding.message);
        addDifferences(architectureOf(saved.config.model), architectureOf(config.model), faults);
    }
    if (!faults.empty())
        refuse("resume: {} is of another model: {}. Give the model that saved it; or, to change the model, merge the "
               "checkpoint into a folder and start a new run from that",
               layout.folder.string(), joinFirst(faults, 4));
    if (!folder)
        findings.push_back(
            {Severity::Warning, "unknown_architecture",
             "resume: the checkpoint has no config.json, so only its shapes were compared with the model",
             "Copy the config.json of its model into " + layout.folder.string() + " to compare the rest."});
}

void checkPretrainedWeights(const RunConfig& config, std::vector<Finding>& findings) {
    const fs::path& folder = config.model.pretrained;
    const Layout layout = openCheckpoint(folder);
    requireWhole(layout);
    const Claims claims(layout, config);
    for (const Tie& tie : claims.spec.ties)
        if (tie.holds && claims.contradicts(tie))
            refuse("{0} has an {1} of its own, which {2} would discard. Keep it with --set model.{2}=false",
                   folder.string(), tie.name, tie.key);

    Faults faults = claims.faults;
    const RunConfig original = checkModelFolder(folder).config;
    addDifferences(headsOf(original.model), headsOf(config.model), faults);
    // Weights that the folder's own model has, and this one has not, go because the config says so.
    const std::vector<const Tensor*> strangers = Claims(layout, original).unclaimed();
    std::vector<std::string> dropped;
    for (const Tensor* tensor : claims.unclaimed()) {
        if (isDerivedBuffer(tensor->name))
            continue;
        if (isInLanguageModel(tensor->name) && std::ranges::binary_search(strangers, tensor))
            faults.push_back("the model lacks its " + tensor->name);
        else
            dropped.push_back(tensor->name);
    }
    if (!faults.empty())
        refuse("{} holds the weights of another model: {}. Change the model's keys to fit them", folder.string(),
               joinFirst(faults, 4));
    if (!dropped.empty())
        findings.push_back({Severity::Warning, "dropped_weights",
                            "model: not part of the config's model, and so left out: " + joinFirst(dropped, 4)});
}

} // namespace shardscope
