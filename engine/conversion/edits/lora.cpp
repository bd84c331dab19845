// Folding gives the model that computes what the base model and its adapter computed together.

#include "engine/conversion/edits/editor.h"
#include "engine/edits/arithmetic.h"
#include "engine/edits/rearrange.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/consolidated/adapter_folder.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/models/model_match.h"
#include "engine/models/parameter_names.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::editing {
namespace {

bool isSwitchedOn(const Json& value) {
    return !value.isNull() && value != Json(false) && value != Json(Json::Array()) && value != Json(Json::Object());
}

/// Refuses every variant in which the adapter is more than a scaled product of two matrices.
void requirePlainLora(const Json& config, bool baseIsGiven) {
    if (config["peft_type"] != Json("LORA"))
        refuse("the adapter's type is {}, and only LoRA can be folded", toText(config["peft_type"]));
    for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens",
                            "arrow_config", "layer_replication", "target_parameters", "trainable_token_indices"})
        if (isSwitchedOn(config[key]))
            refuse("the adapter's config sets {}, and only plain LoRA can be folded. PEFT's merge_and_unload may do it",
                   key);
    static const RE2 changesBase("(?i)pissa.*|olora|corda|loftq|lora_ga");
    if (const Json& start = config["init_lora_weights"];
        baseIsGiven && start.isString() && RE2::FullMatch(start.string(), changesBase))
        refuse("the adapter was initialised with {}, which changes the base model's weights too. Convert it to plain "
               "LoRA with PEFT first",
               start.string());
}

std::string withoutPeftPrefix(std::string name) {
    const std::size_t at = name.starts_with(peftPrefix) ? 0 : name.find('.' + std::string(peftPrefix));
    return at == std::string::npos ? name : name.erase(at == 0 ? 0 : at + 1, peftPrefix.size());
}

class Folder {
public:
    Folder(Editor& editor, Json config)
        : m_editor(editor), m_config(std::move(config)), m_tensors(std::exchange(editor.layout.tensors, {})) {}

    Index run() {
        std::vector<std::pair<std::string, const Tensor*>> plain;
        for (const Tensor& tensor : m_tensors) {
            m_editor.release(tensor);
            for (const std::string& name :
                 tensor.kind == TensorKind::Nameless ? std::vector<std::string>() : namesOf(tensor)) {
                const std::optional<AdapterPart> part = adapterPartOf(name);
                if (!part)
                    plain.emplace_back(withoutAdapterWrappers(name), &tensor);
                else if (part->kind == "modules_to_save")
                    m_trainedCopies.emplace(savedAdapterName(name), &tensor);
                else
                    m_adapters[part->module + ".weight"].emplace(part->kind, &tensor);
            }
        }
        const Index count = std::ssize(m_adapters);
        for (const auto& [name, tensor] : plain)
            add(name, m_trainedCopies.contains(name) ? *m_trainedCopies.extract(name).mapped() : *tensor);
        for (const auto& [name, tensor] : m_trainedCopies)
            add(name, *tensor);
        if (!m_adapters.empty())
            refuse("the model has no {}, which the adapter changes", m_adapters.begin()->first);
        return count;
    }

private:
    using Matrices = std::map<std::string, const Tensor*>;

    /// An adapter on one name of a tied weight changes only that use of it, so the tie ends.
    void add(const std::string& name, const Tensor& tensor) {
        std::vector<Tensor>& tensors = m_editor.layout.tensors;
        const auto adapter = m_adapters.extract(name);
        if (!tensor.bestWeights())
            return;
        if (const auto tied = m_positions.find(&tensor); !adapter && tied != m_positions.end())
            return tensors[tied->second].aliases.push_back(withoutPeftPrefix(name));
        Content weights = adapter ? folded(name, tensor, adapter.mapped()).content() : *tensor.bestWeights();
        weights.role = role::weight;
        if (adapter)
            m_editor.pending().tensors.insert(withoutPeftPrefix(name));
        else
            m_positions.emplace(&tensor, tensors.size());
        const Content* stored = tensor.find(role::weight);
        tensors.push_back({.name = withoutPeftPrefix(name),
                           .kind = tensor.kind == TensorKind::Buffer ? tensor.kind : TensorKind::Unknown,
                           .shape = tensor.shape,
                           .contents = {std::move(weights)},
                           .split = tensor.split,
                           .precision = stored ? stored->dtype : tensor.weightType()});
    }

    Operand folded(const std::string& name, const Tensor& weight, const Matrices& matrices) const {
        const bool isEmbedding = matrices.contains("lora_embedding_A");
        const std::string kind = isEmbedding ? "lora_embedding_" : "lora_";
        const auto isMatrix = [](const auto& entry) {
            return entry.second->shape.size() == 2 && entry.second->bestWeights();
        };
        if (matrices.size() != 2 || !matrices.contains(kind + 'A') || !matrices.contains(kind + 'B') ||
            weight.shape.size() != 2 || !std::ranges::all_of(matrices, isMatrix))
            refuse("the adapter of {} is not the two matrices of a linear layer or an embedding", name);
        const Operand a = bestWeightsOf(*matrices.at(kind + 'A'));
        const Operand b = bestWeightsOf(*matrices.at(kind + 'B'));
        const std::string module = withoutWrappers(withoutPeftPrefix(name.substr(0, name.rfind('.'))));
        const Index rank = a.shape()[0];
        if (const Json& configured = valueFor(module, "rank_pattern", "r");
            configured != Json(rank) || b.shape()[1] != rank)
            refuse("the adapter of {} has the rank {}, and its config gives {}", name, rank, toText(configured));
        const double divisor = m_config["use_rslora"] == Json(true) ? std::sqrt(rank) : static_cast<double>(rank);
        const auto scale = static_cast<float>(valueFor(module, "alpha_pattern", "lora_alpha").number() / divisor);
        const Shape product{b.shape()[0], a.shape()[1]};
        const bool isTransposed =
            isEmbedding || (product[0] == product[1] ? isSquareConv1d(module) : weight.shape != product);
        if (weight.shape != (isTransposed ? Shape{product[1], product[0]} : product))
            refuse("the adapter is of another base: {} has the shape {}, and its adapter gives {}", name,
                   formatShape(weight.shape), formatShape(product));
        return isTransposed ? plusProduct(bestWeightsOf(weight), permuted(a, {1, 0}), permuted(b, {1, 0}), scale)
                            : plusProduct(bestWeightsOf(weight), b, a, scale);
    }

    /// PEFT takes the first key that matches the end of the module's name.
    const Json& valueFor(const std::string& module, std::string_view patterns, std::string_view fallback) const {
        if (!m_config[patterns].isObject())
            return m_config[fallback];
        for (const auto& [key, value] : m_config[patterns].object()) {
            const RE2 pattern(fmt::format(R"((.*\.)?({}))", key), RE2::Quiet);
            if (!pattern.ok())
                refuse("'{}' in the adapter's {} cannot be read: {}", key, patterns, pattern.error());
            if (RE2::FullMatch(module, pattern))
                return value;
        }
        return m_config[fallback];
    }

    /// GPT-2's Conv1D has its inputs along the first axis, and a square one does not show that. PEFT goes by the
    /// module's class, and leaves in the config what it found for the last layer.
    bool isSquareConv1d(const std::string& module) const {
        static const RE2 conv1d(R"((^|\.)(c_attn|c_proj|c_fc|q_attn)$)");
        static const RE2 usesConv1d("gpt2|gpt-sw3|openai-gpt|imagegpt|decision_transformer|clvp.*");
        const Json type = m_editor.layout.model ? m_editor.layout.model->config["model_type"] : Json();
        const bool isFlagged = m_config["fan_in_fan_out"] == Json(true);
        if (!RE2::PartialMatch(module, conv1d))
            return isFlagged && !type.isString();
        if (!type.isString() && !isFlagged)
            refuse("{} is square, and may be a Linear or a Conv1D; give the model's config.json with --model", module);
        return isFlagged || RE2::FullMatch(type.string(), usesConv1d);
    }

    Editor& m_editor;
    const Json m_config;
    const std::vector<Tensor> m_tensors;
    /// The keys are the names of the base model's tensors, without PEFT's wrappers.
    std::map<std::string, Matrices> m_adapters;
    std::map<std::string, const Tensor*> m_trainedCopies;
    std::map<const Tensor*, std::size_t> m_positions;
};

/// An adapter with added tokens brings embeddings that the base's config does not describe.
void followAddedTokens(Editor& editor) {
    static const RE2 embedding(R"((^|\.)(embed_tokens|embed_in|wte)\.weight$)");
    const std::optional<ModelMatch> match = matchModel(editor.layout);
    for (const ModelMatch::Entry& entry : match ? match->entries : std::vector<ModelMatch::Entry>())
        if (entry.tensor && entry.tensor->shape.size() == 2 && entry.tensor->shape[0] != entry.spec->shape[0] &&
            RE2::PartialMatch(entry.name, embedding))
            return setVocabularySize(editor, entry.tensor->shape[0]);
}

} // namespace

void foldLora(Editor& editor, const Edit&) {
    Layout& layout = editor.layout;
    const MergeRequest request{.source = editor.checkpoint};
    if (!consolidated::holdsAdapter(layout, request))
        refuse("the checkpoint holds no PEFT adapter");
    const std::vector<consolidated::Adapter> adapters = consolidated::adaptersOf(layout, request);
    if (adapters.size() > 1)
        refuse("the model has {} adapters; --drop all but the one to fold", adapters.size());
    const Json config = adapters.front().config.readJson();
    requirePlainLora(config, !editor.checkpoint.base.empty());
    if (!consolidated::holdsBaseOfAdapter(layout))
        refuse("the checkpoint holds only the adapter; give the model that it was trained on with --base");
    if (isQuantized(layout))
        layout = *fullyDequantized(std::make_shared<const Layout>(std::move(layout)));
    if (std::ranges::any_of(layout.tensors, hasMoments))
        editor.warn("the optimizer's state, which belongs to the adapter and has no meaning for the folded model",
                    finding::unreadState);
    const Index count = Folder(editor, config).run();
    layout.state.groups.clear();
    layout.state.scheduler = {};
    // No trainer can resume from the result, so it loses the files that would say so.
    layout.trainer.reset();
    layout.companions.clear();
    followAddedTokens(editor);
    editor.pending().foldsAdapter = editor.pending().changesStructure = true;
    editor.tell(fmt::format("fold the LoRA adapter into {}", counted(count, "weight")));
}

} // namespace shardscope::editing
