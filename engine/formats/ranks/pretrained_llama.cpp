// transformers has other names for Meta's Llama, and another order of the rows in each head of the queries and keys.

#include "engine/edits/tensor_list.h"
#include "engine/formats/ranks/details.h"
#include "engine/formats/ranks/llama_params.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/layout/expression.h"
#include "engine/layout/layout_index.h"
#include "engine/models/model.h"
#include "engine/storage/memory_store.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstring>

namespace shardscope::ranks {
namespace {

/// Meta's rotary embedding turns each even row of a head with the next one. transformers turns the first half of the
/// rows with the second half, so it has the even rows first.
class EvenRowsFirst : public Expression {
public:
    EvenRowsFirst(std::shared_ptr<const Layout> owner, const Tensor& tensor, Index headRows)
        : m_owner(std::move(owner)), m_tensor(tensor), m_headRows(headRows) {}

    void evaluate(const Values&, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const override {
        std::memset(out, 0, bytesOf(as, range.size()));
        std::vector<std::byte> head;
        for (const Block& block : blocksIn(slice, range)) {
            const Range rows{block.box.offset[0], block.box.offset[0] + block.box.size[0]};
            const Index rowBytes = bytesOf(as, block.box.size[1]);
            for (Index first = rows.begin - rows.begin % m_headRows; first < rows.end; first += m_headRows) {
                // The wanted rows come from two runs at most, and what lies between those is not read.
                const Range wanted = intersect(rows, Range{first, first + m_headRows});
                for (const Range half : {Range{0, m_headRows / 2}, Range{m_headRows / 2, m_headRows}}) {
                    const Range own = intersect(half, Range{wanted.begin - first, wanted.end - first});
                    if (own.empty())
                        continue;
                    const Index begin = first + 2 * (own.begin - half.begin);
                    head.resize(2 * own.size() * rowBytes);
                    reader.read(input(), Box{{begin, block.box.offset[1]}, {2 * own.size(), block.box.size[1]}}, as,
                                head.data());
                    for (Index row = 0; row < own.size(); ++row) {
                        const Index local = block.local[0] + first + own.begin + row - rows.begin;
                        std::memcpy(out + bytesOf(as, local * slice.shape[1] + block.local[1] - range.begin),
                                    head.data() + (2 * row + (half.begin > 0 ? 1 : 0)) * rowBytes, rowBytes);
                    }
                }
            }
        }
    }

    std::vector<Values> inputs(const Values&) const override { return {input()}; }

private:
    Values input() const { return {m_tensor, *m_tensor.bestWeights()}; }

    std::shared_ptr<const Layout> m_owner;
    const Tensor& m_tensor;
    Index m_headRows;
};

std::string pretrainedNameOf(const std::string& name) {
    static const std::map<std::string, std::string, std::less<>> modules{{"tok_embeddings", "model.embed_tokens"},
                                                                         {"norm", "model.norm"},
                                                                         {"output", "lm_head"},
                                                                         {"attention.wq", "self_attn.q_proj"},
                                                                         {"attention.wk", "self_attn.k_proj"},
                                                                         {"attention.wv", "self_attn.v_proj"},
                                                                         {"attention.wo", "self_attn.o_proj"},
                                                                         {"feed_forward.w1", "mlp.gate_proj"},
                                                                         {"feed_forward.w2", "mlp.down_proj"},
                                                                         {"feed_forward.w3", "mlp.up_proj"},
                                                                         {"attention_norm", "input_layernorm"},
                                                                         {"ffn_norm", "post_attention_layernorm"}};
    static const RE2 parts(R"((layers\.\d+\.)?(.*)\.weight)");
    std::string layer;
    std::string module;
    if (!RE2::FullMatch(name, parts, &layer, &module) || !modules.contains(module))
        refuse("transformers' Llama has nothing that {} would be. Merge to x.safetensors, which keeps Meta's names",
               name);
    return fmt::format("{}{}{}.weight", layer.empty() ? "" : "model.", layer, modules.at(module));
}

void refuseUnknownSettings(const LlamaParams& params) {
    static const RE2 known("dim|n_layers|n_heads|n_kv_heads|head_dim|hidden_dim|vocab_size|multiple_of|norm_eps|"
                           "ffn_dim_multiplier|rope_theta|use_scaled_rope|rope_scaling_factor|rope_high_freq_factor|"
                           "sliding_window|max_seq_len|max_batch_size");
    for (const auto& [key, value] : params.json.object())
        if (!RE2::FullMatch(key, known) && !value.isNull())
            refuse("{} sets '{}', and what that means in a config.json is not known. Give the model's config with "
                   "--model, or merge to x.safetensors",
                   llamaParamsFile, key);
}

Json configOf(const LlamaParams& params, const Layout& model) {
    refuseUnknownSettings(params);
    const Json& given = params.json;
    const auto numberOr = [&](std::string_view key, double fallback) {
        return given[key].isNull() ? fallback : given[key].number();
    };
    const auto rowsOf = [&](std::string_view name) {
        const Tensor* tensor = model.find(name);
        if (!tensor || tensor->shape.size() != 2)
            refuse("the model lacks the matrix {}", name);
        return tensor->shape.front();
    };
    const bool isMistral = !given["sliding_window"].isNull();
    const bool isScaled = given["use_scaled_rope"] == Json(true);
    const Index vocabulary = rowsOf("model.embed_tokens.weight");
    const double base = numberOr("rope_theta", 10'000);
    // No file records these, so they are those of the release that has such a base and vocabulary.
    const Index positions = isScaled          ? 131'072
                            : isMistral       ? 32'768
                            : base == 500'000 ? 8192
                            : base > 10'000   ? 16'384
                                              : 4096;
    const bool hasNewTokens = vocabulary == 128'256;
    Json config =
        Json::Object{{"architectures", Json::Array{isMistral ? "MistralForCausalLM" : "LlamaForCausalLM"}},
                     {"model_type", isMistral ? "mistral" : "llama"},
                     {"dtype", "bfloat16"},
                     {"vocab_size", vocabulary},
                     {"hidden_size", params.width},
                     {"intermediate_size", rowsOf("model.layers.0.mlp.gate_proj.weight")},
                     {"num_hidden_layers", params.layers},
                     {"num_attention_heads", params.heads},
                     {"num_key_value_heads", params.keyHeads},
                     {"head_dim", params.headWidth},
                     {"hidden_act", "silu"},
                     {"rms_norm_eps", numberOr("norm_eps", 1e-5)},
                     {"rope_theta", base},
                     {"max_position_embeddings", given["max_seq_len"].isInteger() ? given["max_seq_len"] : positions},
                     {"tie_word_embeddings", false},
                     {"bos_token_id", hasNewTokens ? 128'000 : 1},
                     {"eos_token_id", hasNewTokens ? 128'001 : 2}};
    if (isMistral)
        config.set("sliding_window", given["sliding_window"].integer());
    if (isScaled)
        config.set("rope_scaling", Json::Object{{"rope_type", "llama3"},
                                                {"factor", numberOr("rope_scaling_factor", 8)},
                                                {"low_freq_factor", 1.0},
                                                {"high_freq_factor", numberOr("rope_high_freq_factor", 4)},
                                                {"original_max_position_embeddings", 8192}});
    return config;
}

/// A config that does not fit would make transformers fill tensors at random.
void requireFit(const Layout& layout) {
    if (!layout.model->spec)
        refuse("{} does not describe a Llama: {}", layout.model->configFile.string(), layout.model->whyUnknown);
    const TensorsByName tensors(layout);
    for (const ParameterSpec& parameter : layout.model->spec->parameters)
        if (const Tensor* tensor = tensors.find(parameter.name); !tensor || tensor->shape != parameter.shape)
            refuse("the model's config needs {} of shape {}, and the files {}", parameter.name,
                   formatShape(parameter.shape), tensor ? "give " + formatShape(tensor->shape) : "lack it");
}

} // namespace

std::shared_ptr<const Layout> asPretrained(std::shared_ptr<const Layout> source) {
    const auto* details = dynamic_cast<const Details*>(source->details.get());
    const auto lacksRule = [](const Finding& finding) { return finding.code == finding::missingRule; };
    if (!source->find(llamaQueries) || !source->find(llamaEmbedding) ||
        std::ranges::any_of(source->findings, lacksRule))
        return source;
    const Location beside = source->folder / llamaParamsFile;
    const bool hasParams = details && !details->params.isNull();
    if (!hasParams && (source->folder.empty() || !beside.isFile())) {
        if (details && source->model && source->model->spec)
            refuse("the tensors have Meta's names, and transformers would fill the model with random weights. Put the "
                   "model's {} beside them, or merge to x.safetensors",
                   llamaParamsFile);
        return source;
    }
    const LlamaParams params(hasParams ? details->params : beside.readJson());
    if (const auto faults = params.faultsOf([&](const std::string& name) { return source->find(name); });
        !faults.empty())
        refuse("the files do not fit {}: {}", llamaParamsFile, joinFirst(faults, 3));
    const auto layout = std::make_shared<Layout>(*source);
    layout->tensors.clear();
    layout->state.groups.clear();
    for (const Tensor& own : source->tensors) {
        if (own.kind == TensorKind::Nameless || !own.bestWeights())
            continue;
        if (own.name.ends_with("rope.freqs")) {
            markRedundant(*layout, *own.bestWeights());
            continue;
        }
        Tensor& tensor = layout->tensors.emplace_back(
            Tensor{.name = pretrainedNameOf(own.name), .shape = own.shape, .contents = {*own.bestWeights()}});
        for (const std::string& alias : own.aliases)
            tensor.aliases.push_back(pretrainedNameOf(alias));
        if (!own.name.ends_with(".wq.weight") && !own.name.ends_with(".wk.weight"))
            continue;
        if (params.headWidth % 2 != 0 || own.shape.size() != 2 || own.shape[0] % params.headWidth != 0)
            refuse("{} of shape {} has no heads of {} rows that turn in pairs", own.name, formatShape(own.shape),
                   params.headWidth);
        markRedundant(*layout, *own.bestWeights());
        tensor.contents = {{.role = own.bestWeights()->role,
                            .dtype = own.bestWeights()->dtype,
                            .combine = Combine::Computed,
                            .expression = std::make_shared<const EvenRowsFirst>(source, own, params.headWidth)}};
    }
    if (!layout->model) {
        const std::string config = toText(configOf(params, *layout), true) + "\n";
        layout->model = std::make_shared<const Model>(readModel(fileInMemory("config.json", config)));
        layout->findings.push_back(
            {.severity = Severity::Warning,
             .code = "derived_config",
             .message = fmt::format("config.json follows from {}, which does not record the context length or the "
                                    "special tokens; --model takes the published config with its tokenizer",
                                    llamaParamsFile)});
    }
    requireFit(*layout);
    return layout;
}

} // namespace shardscope::ranks
