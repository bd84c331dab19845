#include "engine/runs/config/config_document.h"

#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr Index maxConfigBytes = 1 << 20;
constexpr std::size_t maxKeys = 2000;

void dropDuplicates(Json& json, const std::string& path, std::vector<Finding>& findings) {
    if (!json.isObject())
        return;
    if (json.object().size() > maxKeys)
        refuse("this is no config: an object has {} keys, over the limit of {}", json.object().size(), maxKeys);
    Json unique = Json::Object();
    for (auto& [key, value] : json.object()) {
        dropDuplicates(value, path + key + ".", findings);
        if (unique.find(key))
            findings.push_back(
                {Severity::Note, "duplicate_key", fmt::format("{}{}: given twice; the last one counts", path, key)});
        unique.set(key, std::move(value));
    }
    json = std::move(unique);
}

void makeAbsolute(Json& object, std::string_view key, const fs::path& folder) {
    if (!object[key].isString() || object[key].string().empty())
        return;
    const std::string& path = object[key].string();
    const char* home = std::getenv("HOME");
    const fs::path absolute = path.starts_with("~/") && home ? fs::path(home) / path.substr(2) : folder / path;
    std::error_code error;
    const fs::path tidy = fs::weakly_canonical(absolute.parent_path(), error) / absolute.filename();
    object.set(key, (error ? absolute : tidy).string());
}

/// "owner/model" stays a name on the Hub, unless a folder has the owner's name.
void makeModelAbsolute(Json& object, std::string_view key, const fs::path& folder) {
    const std::string name = object[key].isString() ? object[key].string() : "";
    if (!isHubName(name) || fs::exists(folder / name.substr(0, name.find('/'))))
        makeAbsolute(object, key, folder);
}

void makePathsAbsolute(Json& config, const fs::path& folder) {
    makeModelAbsolute(config, "model", folder);
    for (auto& [key, section] : config.object()) {
        if (key == "model") {
            makeModelAbsolute(section, "pretrained", folder);
        } else if (key == "data") {
            makeAbsolute(section, "train", folder);
            makeAbsolute(section, "validation", folder);
        }
    }
}

/// Keys of one model do not describe another; and a folder with a few keys changed is still that folder.
void prepareModel(Json& base, const Json& model) {
    const Json& old = base["model"];
    if (!model.isObject() || old.isNull())
        return;
    if (!model["model_type"].isNull() && !(model["model_type"] == old["model_type"]))
        base.set("model", old["model_type"].isNull() && old.isObject() ? old : Json(Json::Object()));
    else if (old.isString())
        base.set("model", Json::Object{{"pretrained", old}});
}

void mergeObjects(Json& base, const Json& overrides) {
    if (!base.isObject())
        base = Json::Object();
    for (const auto& [key, value] : overrides.object()) {
        if (value.isNull())
            std::erase_if(base.object(), [&name = key](const auto& member) { return member.first == name; });
        else if (value.isObject())
            mergeObjects(base.set(key, base[key]), value);
        else
            base.set(key, value);
    }
}

void flatten(const Json& json, const std::string& path, Json::Object& leaves) {
    if (!json.isObject())
        leaves.emplace_back(path, json);
    else
        for (const auto& [key, value] : json.object())
            flatten(value, path.empty() ? key : path + "." + key, leaves);
}

} // namespace

Json parseConfig(std::string_view text, std::string_view origin, const fs::path& folder,
                 std::vector<Finding>& findings) {
    if (std::ssize(text) > maxConfigBytes)
        refuse("{} is over the limit of {} for a config", origin, formatBytes(maxConfigBytes));
    Json config = parseJson(text, origin);
    if (!config.isObject())
        refuse("{} is no config: it must hold one JSON object", origin);
    dropDuplicates(config, "", findings);
    makePathsAbsolute(config, fs::absolute(folder));
    return config;
}

Json readConfigFile(const fs::path& file, std::vector<Finding>& findings) {
    return parseConfig(readText(file, maxConfigBytes), file.string(), fs::absolute(file).parent_path(), findings);
}

void mergeConfig(Json& base, const Json& overrides) {
    prepareModel(base, overrides["model"]);
    const Json before = base["model"];
    mergeObjects(base, overrides);
    if (!overrides["model"].isObject() || base["model"]["pretrained"].isNull())
        return;
    // A null that finds no key to remove here is meant for a key of the folder's config.json.
    Json& model = base.set("model", base["model"]);
    for (const auto& [key, value] : overrides["model"].object())
        if (value.isNull() && before[key].isNull())
            model.set(key, Json());
}

void applyAssignment(Json& config, std::string_view assignment, const fs::path& folder) {
    const std::size_t equals = assignment.find('=');
    const std::vector<std::string> keys = split(trimmed(assignment.substr(0, equals)), '.');
    if (equals == std::string_view::npos || keys.empty() || std::ssize(keys) > maxJsonDepth ||
        std::ranges::any_of(keys, &std::string::empty))
        refuse("--set takes KEY.PATH=VALUE, not '{}'", assignment);
    const std::string_view text = trimmed(assignment.substr(equals + 1));
    Json value = text;
    // The parser would take /*.txt or //host/data for a comment.
    if (!text.starts_with('/')) {
        try {
            value = parseJson(text, assignment);
        } catch (const Error&) {
            if (text.starts_with('{') || text.starts_with('['))
                throw;
        }
    }
    for (auto key = keys.rbegin(); key != keys.rend(); ++key)
        value = Json::Object{{*key, std::move(value)}};
    makePathsAbsolute(value, fs::absolute(folder));
    mergeConfig(config, value);
}

Json::Object flattenConfig(const Json& config) {
    Json::Object leaves;
    flatten(config, "", leaves);
    return leaves;
}

} // namespace shardscope
