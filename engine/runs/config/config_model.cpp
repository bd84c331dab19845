#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/config_section.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr Index maxLayers = 1024;
constexpr Index maxWidth = 1 << 18;
constexpr Index maxTable = 1 << 24;
constexpr Index maxExpertsInAll = 1 << 16;
constexpr NumberRange probability{0, 0.999};
constexpr std::string_view unreadReason = "transformers does not read it for this model either";

/// Reads a Hugging Face config, and writes each default into it: ours are not all the same as transformers'.
class ModelReader {
public:
    /// `own` has the keys that the run's config gives, as opposed to those of a model's folder.
    ModelReader(ConfigSection& keys, const Json& own, Json& resolved)
        : m_keys(keys), m_own(own), m_resolved(resolved) {}

    void readGpt2(ModelConfig& model) {
        architecture("GPT2LMHeadModel");
        model.layers = size("n_layer", 12, maxLayers, "num_hidden_layers");
        model.width = size("n_embd", 768, maxWidth, "hidden_size");
        model.keyValueHeads = model.heads = size("n_head", 12, maxWidth, "num_attention_heads");
        model.headWidth = widthOfAHead("n_head", model);
        model.mlpWidth = m_keys.integer("n_inner", 4 * model.width, 1, 4 * maxWidth);
        model.positions = size("n_positions", 1024, maxTable, "max_position_embeddings");
        model.vocabulary = size("vocab_size", 50'257, maxTable);
        model.activation = activation("activation_function", 0);
        model.tiedEmbeddings = flag("tie_word_embeddings", true);
        model.normEpsilon = number("layer_norm_epsilon", 1e-5);
        model.embeddingDropout = number("embd_pdrop", 0, probability);
        model.attentionDropout = number("attn_pdrop", 0, probability);
        model.residualDropout = number("resid_pdrop", 0, probability);
        m_keys.reject({"scale_attn_by_inverse_layer_idx"}, "this variant is not built in");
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
        const Index evenWidth = widthOfAHead("num_attention_heads", model);
        if (model.heads % model.keyValueHeads != 0)
            m_keys.error("num_key_value_heads",
                         fmt::format("{} does not divide the {} heads", model.keyValueHeads, model.heads));
        model.headWidth = size("head_dim", evenWidth, 4096);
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
        if (m_keys.given("pad_token_id")) {
            // PyTorch counts a negative one from the end.
            const Index token = m_keys.integer("pad_token_id", 0, -model.vocabulary, model.vocabulary - 1);
            model.paddingToken = token < 0 ? token + model.vocabulary : token;
        }
        readRope(model);
        m_keys.reject({"rope_interleaved", "sliding_window"}, "this variant is not built in");
        m_keys.rejectUnless("partial_rotary_factor", 1, "all of each head is rotated");
    }

private:
    struct Rope {
        double theta = 0;
        std::optional<RopeScaling> scaling;
        bool operator==(const Rope&) const = default;
    };

    /// transformers 4 has rope_theta beside rope_scaling, and transformers 5 has both in rope_parameters.
    void readRope(ModelConfig& model) {
        const Rope older = ropeSection("rope_scaling", model);
        const Rope newer = ropeSection("rope_parameters", model);
        const auto holdsKeys = [&](const char* key) {
            return m_keys.raw(key).isObject() && !m_keys.raw(key).object().empty();
        };
        if (holdsKeys("rope_scaling") && holdsKeys("rope_parameters") && older != newer)
            contradiction("rope_parameters", "rope_scaling");
        const char* name = holdsKeys("rope_scaling") ? "rope_scaling" : "rope_parameters";
        const Rope& rope = holdsKeys("rope_scaling") ? older : newer;
        model.ropeTheta = m_resolved.set("rope_theta", rope.theta).number();
        model.ropeScaling = rope.scaling;
        if (holdsKeys(name)) {
            Json& section = m_resolved.set(name, m_keys.raw(name));
            section.set("rope_theta", rope.theta);
            if (rope.scaling)
                section.set("original_max_position_embeddings", rope.scaling->originalPositions);
        }
    }

    Rope ropeSection(const std::string& name, const ModelConfig& model) {
        ConfigSection keys = m_keys.section(name);
        const double outerTheta = m_keys.number("rope_theta", ModelConfig().ropeTheta, {1});
        Rope rope{keys.number("rope_theta", outerTheta, {1})};
        if (rope.theta != outerTheta && m_keys.given("rope_theta"))
            contradiction("rope_theta", name + ".rope_theta");
        constexpr auto original = "original_max_position_embeddings";
        const Index outerOriginal = m_keys.integer(original, model.positions, 1);
        keys.raw("type");
        if (keys.choice(keys.given("rope_type") ? "rope_type" : "type", {"default", "llama3"}) == 1) {
            for (const char* key : {"factor", "low_freq_factor", "high_freq_factor"})
                if (!keys.given(key))
                    keys.error(key, "missing; transformers has no default for it");
            rope.scaling = {keys.number("factor", 8, {1}), keys.number("low_freq_factor", 1, {1e-6}),
                            keys.number("high_freq_factor", 4, {1e-6}), keys.integer(original, outerOriginal, 1)};
            if (rope.scaling->highFrequencyFactor < rope.scaling->lowFrequencyFactor)
                keys.error("high_freq_factor", "must not be below low_freq_factor");
            if (rope.scaling->originalPositions != outerOriginal && m_keys.given(original))
                contradiction(original, name + "." + original);
        }
        keys.rejectUnless("partial_rotary_factor", 1, "all of each head is rotated");
        keys.reject({"full_attention", "sliding_attention"}, "all layers share one rotation");
        keys.ignoreAllBut(m_own[name], unreadReason);
        keys.finish();
        return rope;
    }

    void contradiction(std::string_view key, std::string_view other) {
        m_keys.report(Severity::Error, "conflicting_keys", key,
                      fmt::format("contradicts model.{}, which is another spelling of it", other), "Keep one of them.");
    }

    Index widthOfAHead(const char* key, const ModelConfig& model) {
        if (model.width % model.heads != 0)
            m_keys.error(key, fmt::format("{} heads do not divide the width of {}", model.heads, model.width));
        return model.width / model.heads;
    }

    void architecture(const char* name) { m_resolved.set("architectures", Json::Array{name}); }

    Index size(const char* key, Index fallback, Index most, const char* alias = nullptr) {
        const Index value = m_keys.integer(key, fallback, 1, most);
        const Index aliased = alias ? m_keys.integer(alias, value, 1, most) : value;
        if (aliased != value && m_keys.given(key))
            contradiction(key, alias);
        return m_resolved.set(key, aliased).integer();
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
    const Json& m_own;
    Json& m_resolved;
};

/// transformers reads these keys for every model, and would then compute something else than we do.
void rejectOtherVariants(ConfigSection& keys) {
    keys.rejectUnless("is_causal", true, "a token attends only to earlier ones");
    keys.reject(
        {"attention_chunk_size", "per_layer_config", "pruned_heads", "is_encoder_decoder", "add_cross_attention"},
        "this variant is not built in");
    if (const std::vector<std::string> types = keys.texts("layer_types");
        std::ranges::count(types, "full_attention") != std::ssize(types))
        keys.report(Severity::Error, "unsupported_key", "layer_types",
                    "would change the result: every layer has full attention");
    keys.reject({"quantization_config"}, "quantized weights cannot be trained");
    keys.reject({"num_local_experts", "num_experts"}, "experts are set in the config's moe section");
    keys.reject({"transformers_weights"}, "the weights are read from the usual files");
    if (!keys.raw("auto_map")["AutoModelForCausalLM"].isNull())
        keys.report(Severity::Warning, "remote_code", "auto_map",
                    "the model's own code is not run; it trains as transformers builds it without trust_remote_code");
}

/// These keys of a config.json have no bearing on training. They go into the checkpoint's config.json.
void passOver(ConfigSection& keys) {
    constexpr std::string_view common =
        "architectures attn_implementation bos_token_id chunk_size_feed_forward cross_attention_hidden_size "
        "decoder_start_token_id dtype eos_token_id finetuning_task id2label is_decoder is_llama_config label2id "
        "n_ctx n_special name_or_path num_labels output_attentions output_hidden_states output_past pad_token_id "
        "predict_special_tokens prefix pretraining_tp problem_type reorder_and_upcast_attn return_dict sep_token_id "
        "summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj "
        "task_specific_params tf_legacy_loss tie_encoder_decoder tokenizer_class torch_dtype torchscript "
        "transformers.js_config transformers_version unsloth_fixed unsloth_version use_bfloat16 use_cache";
    constexpr std::string_view generation =
        "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size "
        "exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id length_penalty max_length "
        "min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores "
        "remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature top_k top_p "
        "typical_p";
    for (const std::string_view names : {common, generation})
        for (const std::string& key : split(names, ' '))
            keys.raw(key);
}

} // namespace

void readModel(ConfigSection& root, RunConfig& config, std::vector<Finding>& findings) {
    ModelConfig& model = config.model;
    Json own = root.raw("model");
    if (own.isString())
        own = Json::Object{{"pretrained", own}};
    Json document = Json::Object{{"model_type", "gpt2"}};
    try {
        if (!own.isObject())
            refuse("give the keys of a Hugging Face config.json, or the path of a model's folder");
        if (!own["pretrained"].isNull())
            model.pretrained = own["pretrained"].string();
        document = own["pretrained"].isNull() ? own : readModelDocument(model.pretrained, own);
    } catch (const Error& error) {
        root.error("model", error.what());
    }
    model.huggingFace = document;
    ConfigSection keys(&document, "model", findings);
    keys.raw("pretrained");
    keys.reject({"implementation"}, "it can only ask for \"transformers\", with a pretrained model");
    if (!keys.given("model_type"))
        keys.error("model_type", "missing; choose gpt2 or llama");
    model.family = static_cast<ModelFamily>(keys.choice("model_type", {"gpt2", "llama"}));
    model.huggingFace.set("model_type", nameOf(model.family));

    ModelReader reader(keys, own, model.huggingFace);
    model.family == ModelFamily::Gpt2 ? reader.readGpt2(model) : reader.readLlama(model);
    model.initializerRange = keys.number("initializer_range", model.initializerRange);
    config.activationCheckpointing = keys.flag("gradient_checkpointing", false);
    rejectOtherVariants(keys);
    passOver(keys);
    keys.ignoreAllBut(own, unreadReason);
    keys.finish();
}

void readMoe(ConfigSection& root, RunConfig& config) {
    ConfigSection keys = root.section("moe");
    if (!keys.present())
        return;
    MoeConfig& moe = config.moe;
    if (!keys.given("num_experts"))
        keys.error("num_experts", "missing; 0 gives a dense model");
    moe.experts = static_cast<int>(keys.integer("num_experts", 0, 0, maxExpertsInAll / config.model.layers));
    moe.topK = static_cast<int>(keys.integer("top_k", 1, 1, moe.experts > 0 ? moe.experts : ConfigSection::largest));
    moe.epSize = static_cast<int>(keys.integer("ep_size", 1, 1, maxRanks));
    moe.layerInterval = static_cast<int>(keys.integer("layer_interval", 1, 1, config.model.layers));
    moe.lossCoefficient = keys.number("loss_coefficient", moe.lossCoefficient);
    moe.maxGroupSize = keys.integer("max_group_size", moe.maxGroupSize, 1, Index{1} << 50);
    moe.stepByGroup = keys.flag("step_by_group", true);
    keys.reject({"capacity_factor", "drop_tokens", "noisy_gate_policy", "use_residual"},
                "routing has no noise and drops no token");
    keys.finish();
    if (moe.experts == 0) {
        moe = {};
        return;
    }
    // No shape shows it, so a checkpoint has to say it.
    config.model.huggingFace.set("num_experts_per_tok", moe.topK);
    if (config.ranks % moe.epSize != 0 || moe.experts % moe.epSize != 0)
        keys.error("ep_size", fmt::format("{} must divide both the {} ranks and the {} experts", moe.epSize,
                                          config.ranks, moe.experts));
    if (!config.model.pretrained.empty())
        keys.error("num_experts", "a pretrained dense model has no weights for experts");
}

ModelSpec modelSpecOf(const RunConfig& config) {
    if (config.model.family == ModelFamily::External)
        refuse("the parameters of this model are known only once transformers has built it");
    const Family& family = *familyOf(nameOf(config.model.family));
    Json keys = config.model.huggingFace;
    // These keys stay as the user wrote them, which may be "auto" or a bad value.
    for (const auto& [key, alias] : family.aliases.object())
        keys.set(alias.string(), Json());
    keys.set("n_inner", config.model.mlpWidth);
    keys.set("moe.num_experts", config.moe.experts);
    keys.set("moe.layer_interval", config.moe.experts > 0 ? config.moe.layerInterval : 0);
    return family.specFor(std::move(keys));
}

} // namespace shardscope
