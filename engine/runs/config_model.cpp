#include "engine/runs/config_document.h"
#include "engine/runs/config_parts.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr Index maxLayers = 1024;
constexpr Index maxWidth = 1 << 18;
constexpr Index maxTable = 1 << 24;
constexpr Index maxExpertsInAll = 1 << 16;
constexpr NumberRange probability{0, 0.999};

/// Reads a Hugging Face config, and writes each default into it: ours are not all the same as transformers'.
class ModelReader {
public:
    ModelReader(ConfigSection& keys, Json& resolved) : m_keys(keys), m_resolved(resolved) {}

    void readGpt2(ModelConfig& model) {
        architecture("GPT2LMHeadModel");
        model.layers = size("n_layer", 12, maxLayers, "num_hidden_layers");
        model.width = size("n_embd", 768, maxWidth, "hidden_size");
        model.keyValueHeads = model.heads = size("n_head", 12, maxWidth, "num_attention_heads");
        model.headWidth = model.width / model.heads;
        if (model.width % model.heads != 0)
            m_keys.error("n_head", fmt::format("{} heads do not divide the width of {}", model.heads, model.width));
        model.mlpWidth = m_keys.whole("n_inner", 4 * model.width, 1, 4 * maxWidth);
        model.positions = size("n_positions", 1024, maxTable, "max_position_embeddings");
        model.vocabulary = size("vocab_size", 50'257, maxTable);
        model.activation = activation("activation_function", 0);
        model.tiedEmbeddings = flag("tie_word_embeddings", true);
        model.normEpsilon = number("layer_norm_epsilon", 1e-5);
        model.embeddingDropout = number("embd_pdrop", 0, probability);
        model.attentionDropout = number("attn_pdrop", 0, probability);
        model.residualDropout = number("resid_pdrop", 0, probability);
        m_keys.reject({"scale_attn_by_inverse_layer_idx", "add_cross_attention"}, "this variant is not built in");
        m_keys.rejectUnless("scale_attn_weights", true, "attention is always scaled");
        // transformers would default these to 50256.
        for (const char* key : {"bos_token_id", "eos_token_id"})
            if (!m_keys.given(key) && model.vocabulary <= 50'256)
                m_resolved.set(key, Json());
    }

    void readLlama(ModelConfig& model) {
        architecture("LlamaForCausalLM");
        model.layers = size("num_hidden_layers", 32, maxLayers);
        model.width = size("hidden_size", 4096, maxWidth);
        model.heads = size("num_attention_heads", 32, 4096);
        model.keyValueHeads = size("num_key_value_heads", model.heads, 4096);
        if (model.width % model.heads != 0)
            m_keys.error("num_attention_heads",
                         fmt::format("{} heads do not divide the width of {}", model.heads, model.width));
        if (model.heads % model.keyValueHeads != 0)
            m_keys.error("num_key_value_heads",
                         fmt::format("{} does not divide the {} heads", model.keyValueHeads, model.heads));
        model.headWidth = size("head_dim", model.width / model.heads, 4096);
        if (model.headWidth % 2 != 0)
            m_keys.error("head_dim", fmt::format("rotary positions need an even width, not {}", model.headWidth));
        model.mlpWidth = size("intermediate_size", 11'008, 4 * maxWidth);
        model.positions = size("max_position_embeddings", 2048, maxTable);
        model.vocabulary = size("vocab_size", 32'000, maxTable);
        model.activation = activation("hidden_act", 4);
        model.tiedEmbeddings = flag("tie_word_embeddings", false);
        model.attentionBias = flag("attention_bias", false);
        model.mlpBias = flag("mlp_bias", false);
        model.normEpsilon = number("rms_norm_eps", 1e-6);
        model.attentionDropout = number("attention_dropout", 0, probability);
        model.ropeTheta = m_keys.number("rope_theta", model.ropeTheta, {1});
        readRope(m_keys.section("rope_scaling"), model);
        readRope(m_keys.section("rope_parameters"), model);
        m_keys.reject({"rope_interleaved", "sliding_window"}, "this variant is not built in");
        m_keys.rejectUnless("partial_rotary_factor", 1, "all of each head is rotated");
    }

private:
    static void readRope(ConfigSection rope, ModelConfig& model) {
        model.ropeTheta = rope.number("rope_theta", model.ropeTheta, {1});
        rope.rejectUnless("partial_rotary_factor", 1, "all of each head is rotated");
        if (rope.choice(rope.given("rope_type") ? "rope_type" : "type", {"default", "llama3"}) == 1)
            model.ropeScaling = {rope.number("factor", 8, {1}), rope.number("low_freq_factor", 1, {1e-6}),
                                 rope.number("high_freq_factor", 4, {1e-6}),
                                 rope.whole("original_max_position_embeddings", 8192, 1)};
    }

    void architecture(const char* name) { m_resolved.set("architectures", Json::Array{name}); }

    Index size(const char* key, Index fallback, Index most, const char* alias = nullptr) {
        const Index value = m_keys.whole(key, fallback, 1, most);
        // transformers, too, lets the alias win.
        return m_resolved.set(key, alias ? m_keys.whole(alias, value, 1, most) : value).integer();
    }

    double number(const char* key, double fallback, NumberRange range = {}) {
        return m_resolved.set(key, m_keys.number(key, fallback, range)).number();
    }

    bool flag(const char* key, bool fallback) { return m_resolved.set(key, m_keys.flag(key, fallback)).boolean(); }

    Activation activation(const char* key, std::size_t fallback) {
        using enum Activation;
        constexpr Activation kinds[] = {GeluTanh, GeluTanh, Gelu, Relu, Silu, Silu};
        return kinds[m_keys.choice(key, {"gelu_new", "gelu_pytorch_tanh", "gelu", "relu", "silu", "swish"}, fallback)];
    }

    ConfigSection& m_keys;
    Json& m_resolved;
};

/// The model's own keys, over those of its folder.
Json modelDocument(ConfigSection& root, ModelConfig& model) {
    Json given = root.raw("model");
    if (given.isString())
        given = Json::Object{{"pretrained", given}};
    if (!given.isObject())
        refuse("give the keys of a Hugging Face config.json, or the path of a model's folder");
    if (given["pretrained"].isNull())
        return given;
    model.pretrained = given["pretrained"].string();
    const fs::path file = model.pretrained / "config.json";
    if (!fs::is_regular_file(file))
        refuse("{} is no folder with a config.json; models are not downloaded", model.pretrained.string());
    Json document = parseJson(readFile(file, 16 << 20), file.string());
    document.object();
    given.set("pretrained", Json());
    mergeConfig(document, given);
    return document;
}

/// What a config.json may hold that has no bearing on training. It goes into the checkpoint's config.json.
void passOver(ConfigSection& keys) {
    for (const char* key : {"architectures",
                            "bos_token_id",
                            "eos_token_id",
                            "pad_token_id",
                            "use_cache",
                            "torch_dtype",
                            "dtype",
                            "transformers_version",
                            "_name_or_path",
                            "n_ctx",
                            "reorder_and_upcast_attn",
                            "pretraining_tp",
                            "task_specific_params",
                            "summary_type",
                            "summary_use_proj",
                            "summary_activation",
                            "summary_proj_to_labels",
                            "summary_first_dropout",
                            "id2label",
                            "label2id"})
        keys.raw(key);
}

} // namespace

void readModel(ConfigSection& root, RunConfig& config, std::vector<Finding>& findings) {
    ModelConfig& model = config.model;
    Json document = Json::Object{{"model_type", "gpt2"}};
    try {
        document = modelDocument(root, model);
    } catch (const Error& error) {
        root.error("model", error.what());
    }
    model.huggingFace = document;
    ConfigSection keys(&document, "model", findings);
    if (!keys.given("model_type"))
        keys.error("model_type", "missing; choose gpt2 or llama");
    model.family = static_cast<ModelFamily>(keys.choice("model_type", {"gpt2", "llama"}));
    model.huggingFace.set("model_type", nameOf(model.family));

    ModelReader reader(keys, model.huggingFace);
    model.family == ModelFamily::Gpt2 ? reader.readGpt2(model) : reader.readLlama(model);
    model.initializerRange = keys.number("initializer_range", model.initializerRange);
    config.activationCheckpointing = keys.flag("gradient_checkpointing", false);
    keys.reject({"quantization_config"}, "quantized weights cannot be trained");
    keys.reject({"num_local_experts", "num_experts"}, "experts are set in the config's moe section");
    passOver(keys);
    if (model.pretrained.empty())
        keys.finish();
}

void readMoe(ConfigSection& root, RunConfig& config) {
    ConfigSection keys = root.section("moe");
    if (!keys.present())
        return;
    MoeConfig& moe = config.moe;
    if (!keys.given("num_experts"))
        keys.error("num_experts", "missing; 0 gives a dense model");
    moe.experts = static_cast<int>(keys.whole("num_experts", 0, 0, maxExpertsInAll / config.model.layers));
    moe.topK = static_cast<int>(keys.whole("top_k", 1, 1, moe.experts > 0 ? moe.experts : ConfigSection::largest));
    moe.epSize = static_cast<int>(keys.whole("ep_size", 1, 1, maxRanks));
    moe.layerInterval = static_cast<int>(keys.whole("layer_interval", 1, 1, config.model.layers));
    moe.lossCoefficient = keys.number("loss_coefficient", moe.lossCoefficient);
    moe.maxGroupSize = keys.whole("max_group_size", moe.maxGroupSize, 1, Index{1} << 50);
    moe.stepByGroup = keys.flag("step_by_group", true);
    keys.reject({"capacity_factor", "drop_tokens", "noisy_gate_policy", "use_residual"},
                "routing has no noise and drops no token");
    keys.finish();
    if (moe.experts == 0) {
        moe = {};
        return;
    }
    if (config.ranks % moe.epSize != 0 || moe.experts % moe.epSize != 0)
        keys.error("ep_size", fmt::format("{} must divide both the {} ranks and the {} experts", moe.epSize,
                                          config.ranks, moe.experts));
    if (!config.model.pretrained.empty())
        keys.error("num_experts", "a pretrained dense model has no weights for experts");
}

} // namespace shardscope
