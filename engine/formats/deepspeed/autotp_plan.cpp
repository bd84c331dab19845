// This repeats which layers AutoTP cuts in the models of transformers, for checkpoints that do not record it.

#include "engine/formats/deepspeed/autotp.h"
#include "engine/models/model.h"

#include <re2/re2.h>

namespace shardscope::deepspeed {
namespace {

/// The patterns match the end of a linear layer's name.
struct LayerPlan {
    std::string_view modelTypes;
    std::string_view columns;
    std::string_view rows;
    /// Queries, keys and values follow each other in this layer, and gate and up projection in that.
    std::string_view fusedAttention = {};
    std::string_view fusedMlp = {};
    /// AutoTP does not cut this model by itself, so the run needs a `partition_config`.
    bool needsConfig = false;
};

// GPT-NeoX and BLOOM keep query, key and value head by head, so their fused layers are cut like any other.
constexpr std::array<LayerPlan, 5> layerPlans{{
    {"llama|mistral|mixtral|granite|qwen[23](_moe)?|gemma(2|3_text)?",
     R"(self_attn\.[qkv]_proj|mlp\.(gate|up)_proj|lm_head)", R"(self_attn\.o_proj|mlp\.down_proj)"},
    {"gpt_neox", R"(attention\.query_key_value|mlp\.dense_h_to_4h|lm_head|embed_out)",
     R"(attention\.dense|mlp\.dense_4h_to_h)"},
    {"bloom", R"(self_attention\.query_key_value|mlp\.dense_h_to_4h)", R"(self_attention\.dense|mlp\.dense_4h_to_h)"},
    {"phi3", "", R"(self_attn\.o_proj|mlp\.down_proj)", R"(self_attn\.qkv_proj)", R"(mlp\.gate_up_proj)", true},
    {"gpt2", R"(mlp\.c_fc)", R"((attn|mlp)\.c_proj)", R"(attn\.c_attn)", "", true},
}};

class InfoBuilder {
public:
    InfoBuilder(const LayerPlan& plan, const Json& config, const std::vector<const Tensor*>& tensors, int ranks)
        : m_plan(plan), m_config(config), m_ranks(ranks), m_columns(patternOf(plan.columns)),
          m_rows(patternOf(plan.rows)), m_attention(patternOf(plan.fusedAttention)), m_mlp(patternOf(plan.fusedMlp)) {
        for (const Tensor* tensor : tensors)
            add(*tensor);
    }

    std::optional<AutoTpPlan> finish() {
        if (m_rowPatterns.empty())
            return std::nullopt;
        const py::Value info =
            py::makeDict({{"universal_checkpoint_version", 0.4},
                          {"parameter_with_row_parallelism_patterns", py::makeList(std::move(m_rowPatterns))},
                          {"tp_replicated_parameter_patterns", py::makeList(std::move(m_replicated))},
                          {"vocabulary_parameter_patterns", py::makeList({})},
                          {"parameter_with_sub_params", py::makeList(std::move(m_fused))},
                          {"autotp_unsupported_parameter_patterns", py::makeDict()},
                          {"sub_param_shard_widths", py::makeDict()}});
        if (!m_plan.needsConfig)
            return AutoTpPlan{info, py::makeDict()};
        py::List specs;
        const auto addSpec = [&](std::string_view layers, const char* type, const py::Value& parts) {
            const py::Value spec = py::makeDict(
                {{"patterns", py::makeList({fmt::format(R"(.*\.({})\.weight$)", layers)})}, {"partition_type", type}});
            if (!layers.empty())
                specs.push_back(parts.isNone() ? spec : spec.with("shape", py::makeList({parts, -1})));
        };
        addSpec(m_plan.fusedAttention, "column", py::makeList({m_attentionParts.begin(), m_attentionParts.end()}));
        addSpec(m_plan.fusedMlp, "column", 2);
        addSpec(m_plan.columns, "column", {});
        addSpec(m_plan.rows, "row", {});
        return AutoTpPlan{info, py::makeDict({{"partition_config",
                                               py::makeDict({{"use_default_specs", false},
                                                             {"layer_specs", py::makeList(std::move(specs))}})}})};
    }

private:
    static std::string patternOf(std::string_view layers) {
        return layers.empty() ? "" : fmt::format(R"((.*\.)?({})\.(weight|bias))", layers);
    }

    Index setting(std::string_view key, Index otherwise) const {
        return m_config[key].isInteger() ? m_config[key].integer() : otherwise;
    }

    /// AutoTP leaves a tied head alone, and releases that record nothing may leave any head alone.
    bool staysWhole(const Tensor& tensor) const {
        const bool isHead = tensor.name.ends_with("lm_head.weight") || tensor.name.ends_with("embed_out.weight");
        return !tensor.aliases.empty() || (isHead && m_ranks > 1 && tensor.shape[0] == setting("vocab_size", 0));
    }

    void add(const Tensor& tensor) {
        // Python's `re` reads this too, and escapes nothing else in a name.
        std::string pattern = "^";
        for (const char letter : tensor.name)
            pattern += letter == '.' ? std::string("\\.") : RE2::QuoteMeta(std::string(1, letter));
        pattern += '$';
        if (tensor.name.find(".lora_") != std::string::npos)
            refuse("AutoTP's cut of a model with adapters such as {} is not known; give --rules", tensor.name);
        const bool mayBeCut = !tensor.shape.empty() && !staysWhole(tensor);
        if (mayBeCut && RE2::FullMatch(tensor.name, m_attention))
            addFused(tensor, pattern, m_attentionParts = attentionPartsOf(tensor));
        else if (mayBeCut && RE2::FullMatch(tensor.name, m_mlp))
            addFused(tensor, pattern, {tensor.shape[0] / 2, tensor.shape[0] / 2});
        else if (mayBeCut && tensor.shape.size() == 2 && RE2::FullMatch(tensor.name, m_rows))
            m_rowPatterns.emplace_back(pattern);
        else if (!mayBeCut || !RE2::FullMatch(tensor.name, m_columns))
            m_replicated.emplace_back(pattern);
    }

    Shape attentionPartsOf(const Tensor& tensor) const {
        if (tensor.name.ends_with("c_attn.weight") && tensor.shape.size() == 2 &&
            tensor.shape[1] == 3 * tensor.shape[0])
            refuse("AutoTP cannot train GPT-2's Conv1D layers such as {}, only linear layers in their place. For "
                   "tensor parallelism of your own, give --rules",
                   tensor.name);
        const Index heads = std::clamp<Index>(setting("num_attention_heads", setting("n_head", 1)), 1, maxRanks);
        const Index keyHeads = std::clamp<Index>(setting("num_key_value_heads", heads), 1, maxRanks);
        const Index keys = checkedMultiply(tensor.shape[0], keyHeads) / (heads + 2 * keyHeads);
        if (keys * (heads + 2 * keyHeads) != tensor.shape[0] * keyHeads)
            refuse("the {} rows of {} do not fit the {} query and {} key-value heads in config.json", tensor.shape[0],
                   tensor.name, heads, keyHeads);
        return {tensor.shape[0] - 2 * keys, keys, keys};
    }

    void addFused(const Tensor& tensor, const std::string& pattern, const Shape& parts) {
        py::List shape(tensor.shape.begin(), tensor.shape.end());
        py::List sizes;
        for (const Index part : parts)
            sizes.emplace_back(checkedMultiply(part, m_ranks));
        shape.front() = py::makeTuple(std::move(sizes));
        m_fused.push_back(py::makeDict(
            {{"patterns", py::makeList({pattern})}, {"shape", py::makeList(std::move(shape))}, {"partition_dim", 0}}));
    }

    const LayerPlan& m_plan;
    const Json& m_config;
    int m_ranks;
    RE2 m_columns, m_rows, m_attention, m_mlp;
    py::List m_rowPatterns, m_replicated, m_fused;
    Shape m_attentionParts;
};

} // namespace

std::optional<AutoTpPlan> autoTpPlanOf(const Layout& layout, const std::vector<const Tensor*>& tensors, int ranks) {
    if (!layout.model || !layout.model->config["model_type"].isString())
        return std::nullopt;
    const Json& config = layout.model->config;
    for (const LayerPlan& plan : layerPlans)
        if (RE2::FullMatch(config["model_type"].string(), std::string(plan.modelTypes)))
            return InfoBuilder(plan, config, tensors, ranks).finish();
    return std::nullopt;
}

} // namespace shardscope::deepspeed
