#include "engine/models/family.h"
#include "engine/runs/config/config_document.h"
#include "engine/storage/location.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

Json take(Json& object, std::string_view key) {
    Json value = object[key];
    std::erase_if(object.object(), [&](const auto& member) { return member.first == key; });
    return value;
}

void unifyGpt2Sizes(Json& document, const Json& overrides) {
    for (const auto& [key, alias] : familyOf("gpt2")->aliases.object()) {
        if (const Json value = take(document, alias.string()); !value.isNull())
            document.set(key, value);
        if (!overrides[alias.string()].isNull())
            take(document, key);
    }
}

/// Leaves one section, under the name that the overrides use, and the base outside of it.
void unifyRope(Json& document, const Json& overrides) {
    const Json scaling = take(document, "rope_scaling");
    const Json parameters = take(document, "rope_parameters");
    // The older name wins in transformers, and nothing of the other section is kept.
    const bool older = !scaling.isNull() && !(scaling == Json(Json::Object()));
    Json rope = older ? scaling : parameters;
    if (rope.isObject()) {
        if (const Json base = take(rope, "rope_theta"); !base.isNull())
            document.set("rope_theta", base);
        if (const Json type = take(rope, "type"); !type.isNull() && rope["rope_type"].isNull())
            rope.set("rope_type", type);
        if (const Json original = take(document, "original_max_position_embeddings"); !original.isNull())
            rope.set("original_max_position_embeddings", original);
    }
    const bool useOlder = overrides.find("rope_scaling") || (older && !overrides.find("rope_parameters"));
    const char* name = useOlder ? "rope_scaling" : "rope_parameters";
    if (!overrides[name]["rope_theta"].isNull())
        take(document, "rope_theta");
    if (rope.isObject() && !overrides[name]["type"].isNull())
        take(rope, "rope_type");
    if (rope.isObject() && !overrides["original_max_position_embeddings"].isNull())
        take(rope, "original_max_position_embeddings");
    if (!rope.isNull())
        document.set(name, rope);
}

} // namespace

bool isHubName(const std::string& text) {
    return RE2::FullMatch(text, R"(\w[\w.-]*/\w[\w.-]*)");
}

bool hasTokenizer(const fs::path& folder) {
    return std::ranges::any_of(std::array{"tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt"},
                               [&](const char* name) { return Location(folder / name).isFile(); });
}

bool hasOwnTokens(const fs::path& folder) {
    for (const char* name : {"tokenizer.json", "vocab.json"}) {
        if (!Location(folder / name).isFile())
            continue;
        const Json document = Location(folder / name).readJson();
        const Json& vocabulary = document["model"].isObject() ? document["model"]["vocab"] : document;
        for (char letter = 'a'; letter <= 'z'; ++letter)
            if (!(vocabulary[std::string(1, letter)] == Json(int{letter})))
                return true;
        return false;
    }
    return hasTokenizer(folder);
}

Json readModelDocument(const fs::path& folder, const Json& overrides) {
    const fs::path file = folder / "config.json";
    if (!Location(file).isFile())
        refuse("{} is no folder with a config.json", folder.string());
    Json document = Location(file).readJson(16 << 20);
    if (!document.isObject())
        refuse("{} must hold one JSON object", file.string());
    if (document["model_type"] == Json("gpt2"))
        unifyGpt2Sizes(document, overrides);
    else
        unifyRope(document, overrides);
    mergeConfig(document, overrides);
    take(document, "pretrained");
    return document;
}

} // namespace shardscope
