// This reads the config's model where transformers builds it, and so knows little more than its name.

#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_section.h"
#include "engine/runs/config/example_file.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

bool needsTokenizer(const Json& data, const fs::path& folder, const Json& stored) {
    if (!data["train"].isString() || dataKindOf(data["train"].string()) == DataKind::Ids ||
        (data["dtype"].isString() && lowerCase(data["dtype"].string()) == "uint8"))
        return false;
    const Json& vocabulary = stored["vocab_size"];
    // A large tokenizer takes long to parse, and cannot be one of bytes.
    return vocabulary.isInteger() && vocabulary.integer() > 256 ? hasTokenizer(folder) : hasOwnTokens(folder);
}

} // namespace

bool readTransformersModel(ConfigSection& root, RunConfig& config) try {
    Json own = root.raw("model");
    if (own.isString())
        own = Json::Object{{"pretrained", own}};
    if (!own["pretrained"].isString())
        return false;
    const fs::path source = own["pretrained"].string();
    const bool isOnHub = isHubName(source.string()) && !fs::exists(source);
    if (!isOnHub && !fs::is_regular_file(source / "config.json"))
        return false;
    const Json stored = isOnHub ? Json() : readJson(source / "config.json", 16 << 20);
    const Json& type = own["model_type"].isNull() ? stored["model_type"] : own["model_type"];
    const bool isBuiltIn =
        !type.isString() || lowerCase(type.string()) == "gpt2" || lowerCase(type.string()) == "llama";
    if (!isOnHub && isBuiltIn && !(own["implementation"] == Json("transformers")) &&
        !needsTokenizer(root.raw("data"), source, stored))
        return false;

    const auto size = [&](const char* key, const char* older, Index fallback) {
        for (const Json* keys : {&std::as_const(own), &stored["text_config"], &stored})
            for (const char* name : {key, older})
                if ((*keys)[name].isInteger() && (*keys)[name].integer() > 0)
                    return std::min((*keys)[name].integer(), ConfigSection::largest);
        return fallback;
    };
    config.model = {.family = ModelFamily::External,
                    .pretrained = source,
                    .layers = 1,
                    .width = size("hidden_size", "n_embd", usualWidth),
                    .positions = size("max_position_embeddings", "n_positions", ConfigSection::largest),
                    .vocabulary = size("vocab_size", "padded_vocab_size", ConfigSection::largest)};
    config.activationCheckpointing = own["gradient_checkpointing"] == Json(true);
    std::erase_if(own.object(), [](const auto& member) {
        const std::string& key = member.first;
        return key == "pretrained" || key == "implementation" || key == "gradient_checkpointing" ||
               key.starts_with('_');
    });
    config.model.overrides = own;
    if (!stored["quantization_config"].isNull())
        root.error("model", "its weights are quantized, and cannot be trained",
                   "`shardscope merge --dtype bf16` dequantizes them.");
    root.reject({"moe"}, "only the built-in models get their experts from it");
    return true;
} catch (const Error& error) {
    root.error("model", error.what());
    config.model = {.family = ModelFamily::External, .layers = 1, .width = 1, .positions = 1};
    return true;
}

} // namespace shardscope
