#include "engine/formats/megatron/args.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/names.h"
#include "engine/models/mapping.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope::megatron {
namespace {

bool isOn(const Json& value) {
    return !isSameSetting(value, false) && !isSameSetting(value, 0);
}

Json either(const Json& value, const Json& fallback) {
    return value.isNull() ? fallback : value;
}

void erase(Json& args, std::initializer_list<std::string_view> keys) {
    std::erase_if(args.object(), [&](const auto& item) { return std::ranges::count(keys, item.first) > 0; });
}

void takeOlderSpellings(Json& args) {
    if (!args["norm_epsilon"].isNull())
        args.set("layernorm_epsilon", args["norm_epsilon"]);
    if (isOn(args["apply_layernorm_1p"]))
        args.set("layernorm_zero_centered_gamma", true);
    if (isOn(args["use_rotary_position_embeddings"]))
        args.set("position_embedding_type", "rope");
    // Only the models that came before Megatron core read this.
    if (isOn(args["openai_gelu"]) && (isOn(args["use_legacy_models"]) || args["use_mcore_models"] == Json(false)))
        args.set("bias_gelu_fusion", true);
}

void describeAttention(Json& args) {
    const Json heads = args["num_attention_heads"];
    if (args["group_query_attention"] == Json(false) || args["num_query_groups"].isNull())
        args.set("num_query_groups", heads);
    if (args["kv_channels"].isNull() && args["hidden_size"].isInteger() && heads.isInteger() && heads.integer() > 0)
        args.set("kv_channels", args["hidden_size"].integer() / heads.integer());
    if (isOn(args["add_bias_linear"]))
        args.set("add_qkv_bias", true);
    // Megatron counts the tokens before the current one, and those after it.
    if (const Json window = args["window_size"]; window.isArray() && window.array().size() == 2) {
        args.set("sliding_window",
                 window.array()[0].integer() < 0 ? Json() : checkedAdd(window.array()[0].integer(), 1));
        args.set("window_looks_ahead", window.array()[1] != Json(0));
    } else if (args.find("window_size")) {
        args.set("sliding_window", {});
    }
    if (!isOn(args["multi_latent_attention"]))
        return;
    if (args.find("layernorm_epsilon"))
        args.set("attention_latent_norm_epsilon",
                 either(args["attention_latent_norm_epsilon"], args["layernorm_epsilon"]));
    if (!args.find("rotary_scaling_factor"))
        return;
    const bool scalesScores = isOn(args["mscale_all_dim"]);
    if (isSameSetting(args["rotary_scaling_factor"], 1) || (args["rope_type"] == Json("rope") && !scalesScores)) {
        args.set("rope_type", "rope");
        args.set("rotary_scaling_factor", 1.0);
    } else if (!scalesScores && !isSameSetting(either(args["mscale"], 1), 1)) {
        args.set("rope_type", "yarn with mscale but no mscale_all_dim");
    } else {
        args.set("rope_type", either(args["rope_type"], "yarn"));
    }
}

void describeLayersOfExperts(Json& args) {
    const Json frequency = either(args["moe_layer_freq"], 1);
    Json::Array dense;
    for (Index layer = 0; layer < std::min<Index>(either(args["num_layers"], 0).integer(), 100'000); ++layer)
        if (frequency.isArray() ? layer >= std::ssize(frequency.array()) || !isOn(frequency.array()[layer])
                                : layer % std::max<Index>(frequency.integer(), 1) != 0)
            dense.emplace_back(layer);
    // Dense layers that do not lead then fail to match the model's tensors, which names them.
    args.set("leading_dense_layers", dense.size());
    args.set("dense_layers", std::move(dense));
}

void describeExperts(Json& args) {
    if (!isOn(args["num_experts"]))
        return erase(args, {"moe_router_score_function", "moe_router_enable_expert_bias",
                            "moe_router_topk_scaling_factor", "moe_router_num_groups"});
    describeLayersOfExperts(args);
    const Json width = args.set("moe_ffn_hidden_size", either(args["moe_ffn_hidden_size"], args["ffn_hidden_size"]));
    if (const Json shared = args["moe_shared_expert_intermediate_size"]; isOn(shared) && isOn(width))
        args.set("shared_experts", ceilDiv(shared.integer(), width.integer()));
    for (const char* key : {"moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"})
        args.set(key, isOn(args[key]) ? args[key] : 1);
    args.set("routes_by_sinkhorn",
             toText(args["moe_router_load_balancing_type"]).find("sinkhorn") != std::string::npos);
    const Index chosen = either(args["moe_router_topk"], 2).integer();
    const bool isSoftmax = either(args["moe_router_score_function"], "softmax") == Json("softmax");
    args.set("normalises_topk", isSoftmax ? !isOn(args["moe_router_pre_softmax"]) : chosen > 1);
    const Index chosenGroups = args["moe_router_group_topk"].integer();
    args.set("scores_per_group", chosenGroups < args["moe_router_num_groups"].integer() ? chosen / chosenGroups : 2);
}

void saveExperts(Json& args, const Layout& layout) {
    Json::Array hasExperts(args["num_layers"].integer(), 0);
    for (const Tensor& tensor : layout.tensors)
        if (tensor.name.ends_with(".mlp.router.weight"))
            hasExperts.at(*NumberedName::of(tensor.name).layer) = 1;
    args.set("moe_layer_freq", std::ranges::count(hasExperts, Json(0)) == 0 ? Json(1) : Json(hasExperts));
    args.set("ffn_hidden_size", either(args["ffn_hidden_size"], args["moe_ffn_hidden_size"]));
    if (isOn(args["shared_experts"]))
        args.set("moe_shared_expert_intermediate_size",
                 checkedMultiply(args["shared_experts"].integer(), args["moe_ffn_hidden_size"].integer()));
    args.set("moe_router_pre_softmax", args["moe_router_score_function"].isNull() && !isOn(args["normalises_topk"]));
    if (isSameSetting(args["moe_router_num_groups"], 1))
        erase(args, {"moe_router_num_groups", "moe_router_group_topk"});
}

/// Tokens that were added later have ids beyond the model's own vocabulary.
std::optional<Index> sizeOfTokenizer(const Location& file) {
    if (!file.isFile())
        return std::nullopt;
    const Json tokenizer = file.readJson();
    const Json& own = tokenizer["model"]["vocab"];
    Index size = own.isArray() ? std::ssize(own.array()) : 0;
    for (const auto& [token, id] : own.isObject() ? own.object() : Json::Object())
        size = std::max(size, checkedAdd(id.integer(), 1));
    for (const Json& added : tokenizer["added_tokens"].isArray() ? tokenizer["added_tokens"].array() : Json::Array())
        size = std::max(size, checkedAdd(added["id"].integer(), 1));
    return size;
}

} // namespace

Json plainArgsOf(const py::Value& args) {
    const py::Value dict =
        args.kind() == py::Kind::Object && !args.isMapping() ? args.node()->call->state.value_or(py::Value()) : args;
    Json::Object plain;
    for (const auto& [key, value] : dict.isMapping() ? dict.items() : py::Items()) {
        const py::Value given = value.kind() == py::Kind::Object ? value.node()->call->arguments : py::Value();
        const py::Value last = given.isSequence() && given.truth() ? given.elements().back() : py::Value();
        if (key.isString())
            plain.emplace_back(key.string(), py::describe(last.isNumber() || last.isString() ? last : value));
    }
    return plain;
}

py::Value withArgs(py::Value args, const Json& changes) {
    if (args.isNone())
        args = py::makeInstance("argparse", "Namespace", py::makeDict());
    for (const auto& [key, value] : changes.object())
        args = args.with(key, key == "window_size" && value.isArray() ? py::makeTuple(py::fromJson(value).elements())
                                                                      : py::fromJson(value));
    return args;
}

Json modelArgsOf(Json saved) {
    if (!saved.find("num_attention_heads"))
        return saved;
    takeOlderSpellings(saved);
    describeAttention(saved);
    if (saved.find("num_experts"))
        describeExperts(saved);
    return saved;
}

Json savedArgsOf(const Json& modelArgs, const Layout& layout) {
    Json args = modelArgs;
    if (args.find("num_query_groups"))
        args.set("group_query_attention", args["num_query_groups"] != args["num_attention_heads"]);
    if (!args["sliding_window"].isNull())
        args.set("window_size", Json::Array{args["sliding_window"].integer() - 1, 0});
    if (isOn(args["num_experts"]))
        saveExperts(args, layout);
    if (args["attention_latent_norm_epsilon"] == args["layernorm_epsilon"])
        erase(args, {"attention_latent_norm_epsilon"});
    for (const char* key : {"rotary_base", "rotary_seq_len_interpolation_factor"}) {
        if (const Json given = args[key]; given.isNumber() && given.number() != std::floor(given.number()))
            refuse("Megatron takes only an integer as its {}, and the config needs {}", key, toText(given));
        else if (given.isNumber())
            args.set(key, given.integer());
    }
    erase(args, {"sliding_window", "dense_layers", "leading_dense_layers", "shared_experts", "normalises_topk",
                 "scores_per_group", "beta_fast", "beta_slow"});
    return args;
}

py::Value argsOfRunConfig(const Json& config) {
    Json args = Json::Object();
    for (const Json* section :
         {&config["optimizer"], &config["ddp"], &config["model"], &config["model"]["transformer"]})
        for (const auto& [key, value] : section->isObject() ? section->object() : Json::Object())
            if (!key.starts_with('_') && !value.isObject())
                args.set(key, value);
    if (!args.find("num_layers"))
        return {};
    constexpr std::pair<const char*, const char*> spellings[] = {
        {"num_experts", "num_moe_experts"},
        {"max_position_embeddings", "seq_length"},
        {"use_rope_scaling", "rope_scaling"},
        {"rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"},
        {"rope_scaling_factor", "scale_factor"},
        {"decoder_first_pipeline_num_layers", "num_layers_in_first_pipeline_stage"},
        {"decoder_last_pipeline_num_layers", "num_layers_in_last_pipeline_stage"},
        {"ddp_bucket_size", "bucket_size"}};
    for (const auto& [arg, key] : spellings)
        if (args.find(key))
            args.set(arg, args[key]);
    if (isOn(args["scale_factor"]))
        args.set("use_rope_scaling", true);
    args.set("untie_embeddings_and_output_weights", !isOn(args["share_embeddings_and_output_weights"]));
    args.set("group_query_attention", isOn(args["num_query_groups"]));
    args.set("vocab_size", either(config["tokenizer"]["vocab_size"], args["vocab_size"]));
    const Json function = either(config["model"]["transformer"]["activation_func"], config["model"]["activation_func"]);
    const std::string name = split(either(function["_target_"], "gelu").string(), '.').back();
    const bool isGated = isOn(args["gated_linear_unit"]);
    args.set("swiglu", isGated && name == "silu");
    args.set("bias_gelu_fusion", !isGated && isOn(args["bias_activation_fusion"]));
    if (name != (isGated ? "silu" : "gelu"))
        args.set("other_activation", (isGated ? "gated " : "") + name);
    return withArgs({}, args);
}

std::string flagsOf(const Json& args) {
    static const std::map<std::string, std::string> whenOff{{"add_bias_linear", "--disable-bias-linear"},
                                                            {"bias_gelu_fusion", "--no-bias-gelu-fusion"}};
    std::vector<std::string> words;
    for (const auto& [key, value] : args.object()) {
        if (whenOff.contains(key) && value == Json(false))
            words.push_back(whenOff.at(key));
        if (whenOff.contains(key) || value.isNull() || value == Json(false) ||
            key == "virtual_pipeline_model_parallel_size")
            continue;
        words.push_back("--" + (key == "layernorm_epsilon" ? "norm-epsilon" : key));
        std::ranges::replace(words.back(), '_', '-');
        std::string text = value.isString() ? value.string() : toText(value);
        if (key == "window_size")
            text = text.substr(1, text.size() - 2);
        if (!value.isBool())
            words.push_back(shellQuoted(text));
    }
    return join(words, " ");
}

Index vocabularyStepOf(const py::Value& args, int tp) {
    return std::clamp<Index>(stepOf(args["make_vocab_size_divisible_by"]).value_or(128), 1, 1 << 24) * tp;
}

Location tokenizerFolderOf(const Layout& layout) {
    return (layout.folder / "tokenizer").isFolder() ? layout.folder / "tokenizer" : layout.folder;
}

std::optional<Index> vocabularyOf(const Layout& layout, Index rows) {
    const py::Value& args = layout.state.other["args"];
    Index size = stepOf(args["vocab_size"]).value_or(0);
    // Most tokenizers ignore the arg, so it counts only if it explains the rows.
    const Index step = vocabularyStepOf(args, layout.topology.tp);
    if (size < 0 || size > rows ||
        (size != rows && ceilDiv(size, step) * step != rows && args.find("tokenizer_type") &&
         py::describe(args["tokenizer_type"]) != Json("NullTokenizer")))
        size = 0;
    if (const auto tokens = sizeOfTokenizer(tokenizerFolderOf(layout) / "tokenizer.json"); tokens && *tokens <= rows)
        size = std::max(size, *tokens);
    return size > 0 ? std::optional(size) : std::nullopt;
}

} // namespace shardscope::megatron
