#include "engine/messages/edits.h"

#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// A key in brackets may be left out.
std::string_view keysOf(EditKind kind) {
    switch (kind) {
    case EditKind::Average:
        return "from [weights]";
    case EditKind::Take:
        return "tensors from";
    case EditKind::Set:
        return "setting";
    case EditKind::Rename:
        return "pattern [replacement]";
    case EditKind::ResizeVocabulary:
        return "size [tensors]";
    case EditKind::FoldLora:
        return "";
    case EditKind::Slice:
        return "tensors [axis] [begin] [end]";
    case EditKind::Transpose:
        return "tensors [axes]";
    case EditKind::Reshape:
        return "tensors shape";
    case EditKind::Concatenate:
    case EditKind::Stack:
    case EditKind::Unstack:
        return "tensors into [axis]";
    case EditKind::Split:
        return "tensors into [axis] [sizes]";
    case EditKind::RepairWeights:
        return "tensors [from]";
    case EditKind::RepairMoments:
        return "tensors [from] [limit]";
    case EditKind::RebuildShards:
        return "[from] [records]";
    case EditKind::ResetOptimizer:
    case EditKind::Drop:
    case EditKind::Order:
    case EditKind::RoundMasters:
    case EditKind::JoinReplicas:
        break;
    }
    return "tensors";
}

void checkKeys(const Json& entry, EditKind kind) {
    std::vector<std::string> keys = split(keysOf(kind), ' ');
    std::erase(keys, "");
    for (std::string& key : keys) {
        if (key.starts_with('['))
            key = key.substr(1, key.size() - 2);
        else if (entry[key].isNull() || entry[key] == Json(Json::Array()) || entry[key] == Json(""))
            refuse("{} needs \"{}\"", nameOf(kind), key);
    }
    for (const auto& [key, value] : entry.object())
        if (key != "edit" && key != "comment" && std::ranges::count(keys, key) == 0)
            refuse("{} has no key \"{}\"; it takes {}", nameOf(kind), key, keys.empty() ? "none" : join(keys, ", "));
}

} // namespace

Json entryOf(const Edit& edit) {
    Json entry = toJson(edit);
    std::erase_if(entry.object(), [](const auto& member) {
        return member.second.isNull() || member.second == Json(Json::Array()) || member.second == Json("");
    });
    return entry;
}

Edit editOf(const Json& given) {
    Json entry = Json::Object();
    for (const auto& [typed, value] : given.object()) {
        const std::string key = lowerCase(typed);
        const bool isList = key == "tensors" || key == "into" || key == "from";
        entry.set(key, isList && value.isString() ? Json(Json::Array{value}) : value);
    }
    if (!entry["edit"].isString())
        refuse("it needs \"edit\", which names its kind");
    std::string kind = entry["edit"].string();
    std::ranges::replace(kind, '-', '_');
    entry.set("edit", kind);
    checkKeys(entry, enumFromName<EditKind>(kind));
    return fromJson<Edit>(entry);
}

std::string optionOf(EditKind kind) {
    std::string flag = "--" + nameOf(kind);
    std::ranges::replace(flag, '_', '-');
    return flag;
}

Edit editOfOption(EditKind kind, const std::string& value) {
    const std::size_t equals = value.find('=');
    switch (kind) {
    case EditKind::Set:
        return {.edit = kind, .setting = value};
    case EditKind::Rename:
        if (equals == 0 || equals == std::string::npos)
            refuse("--rename takes REGEX=REPLACEMENT, not '{}'", value);
        return {.edit = kind, .pattern = value.substr(0, equals), .replacement = value.substr(equals + 1)};
    case EditKind::ResizeVocabulary:
        if (!parseIndex(value))
            refuse("--resize-vocabulary takes the number of tokens, not '{}'", value);
        return {.edit = kind, .size = parseIndex(value)};
    case EditKind::FoldLora:
        return {.edit = kind};
    default:
        return {.edit = kind, .tensors = {value}};
    }
}

std::optional<std::string> optionValueOf(const Edit& edit) {
    switch (edit.edit) {
    case EditKind::Take:
    case EditKind::Drop:
    case EditKind::ResetOptimizer:
        return edit.tensors.size() == 1 ? std::optional(edit.tensors.front()) : std::nullopt;
    case EditKind::Set:
        return edit.setting;
    case EditKind::Rename:
        return edit.pattern.find('=') == std::string::npos ? std::optional(edit.pattern + '=' + edit.replacement)
                                                           : std::nullopt;
    case EditKind::ResizeVocabulary:
        return edit.tensors.empty() && edit.size ? std::optional(std::to_string(*edit.size)) : std::nullopt;
    case EditKind::FoldLora:
        return "";
    default:
        return std::nullopt;
    }
}

Json editsFileOf(Json::Array entries) {
    return Json::Object{{"version", editsVersion}, {"edits", std::move(entries)}};
}

const Json::Array& entriesOf(const Json& file) {
    if (!file["version"].isInteger() || !file["edits"].isArray())
        refuse(R"(a list of edits reads {{"version": {}, "edits": [...]}})", editsVersion);
    if (file["version"].integer() > editsVersion)
        refuse("its version is {}, which needs a newer Shardscope", file["version"].integer());
    return file["edits"].array();
}

std::vector<Edit> parseEdits(const Json& file) {
    std::vector<Edit> edits;
    for (const Json& entry : entriesOf(file)) {
        try {
            edits.push_back(editOf(entry));
        } catch (const Error& error) {
            refuse("edit {}: {}", edits.size() + 1, error.what());
        }
    }
    return edits;
}

std::string inputNameFor(const std::string& path, std::vector<EditInput>& inputs) {
    if (const auto known = std::ranges::find(inputs, path, &EditInput::path); known != inputs.end())
        return known->name;
    for (std::size_t number = inputs.size() + 1;; ++number)
        if (const std::string name = fmt::format("input{}", number);
            std::ranges::count(inputs, name, &EditInput::name) == 0)
            return inputs.emplace_back(EditInput{name, path}).name;
}

std::string recordNameOf(std::string_view file, Index offset) {
    return fmt::format("{}@{}", file, offset);
}

std::string globOfName(std::string_view name) {
    std::string glob;
    for (const char c : name)
        glob += std::string_view("*?[\\").find(c) == std::string_view::npos ? std::string{c} : std::string{'\\', c};
    return glob;
}

std::vector<double> exponentialWeights(double decay, std::size_t count) {
    if (!(decay >= 0 && decay < 1))
        refuse("the decay of an exponential average is at least 0 and less than 1, not {}", decay);
    std::vector<double> weights(count);
    double rest = 1;
    for (std::size_t index = count; index-- > 0; rest *= decay)
        weights[index] = index == 0 ? rest : rest * (1 - decay);
    return weights;
}

} // namespace shardscope
