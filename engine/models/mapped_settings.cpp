// This turns a trainer's args into a config.json, and back.

#include "engine/models/mapping.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope {
namespace {

/// A key of a config may lead into an object, as "rope_scaling.factor" does.
const Json& valueAt(const Json& object, const std::string& key) {
    const std::size_t dot = key.find('.');
    return dot == std::string::npos ? object[key] : object[key.substr(0, dot)][key.substr(dot + 1)];
}

void setValueAt(Json& object, const std::string& key, const Json& value) {
    const std::size_t dot = key.find('.');
    if (dot == std::string::npos) {
        object.set(key, value);
    } else if (!value.isNull()) {
        Json inner = object[key.substr(0, dot)];
        inner.set(key.substr(dot + 1), value);
        object.set(key.substr(0, dot), std::move(inner));
    }
}

Json withDefaults(Json values, const Json& defaults) {
    for (const auto& [key, value] : defaults.object())
        if (!values.find(key))
            values.set(key, value);
    return values;
}

/// transformers has spelt the rotary embedding's settings in several ways, and this gives those of release 4.
Json withPlainRope(Json config) {
    Json rope = config["rope_scaling"].isObject() ? config["rope_scaling"] : config["rope_parameters"];
    if (!rope.isObject())
        return config;
    if (rope.find("rope_theta"))
        config.set("rope_theta", rope["rope_theta"]);
    const Json type = rope.find("rope_type") ? rope["rope_type"] : rope["type"];
    rope.set("rope_type", type == Json("default") ? Json() : type);
    // transformers ignores either of these without the other.
    const auto isSet = [&](std::string_view key) { return rope[key].isNumber() && rope[key].number() != 0; };
    if (!isSet("mscale") || !isSet("mscale_all_dim")) {
        rope.set("mscale", 1.0);
        rope.set("mscale_all_dim", 0.0);
    }
    config.set("rope_scaling",
               withDefaults(rope, Json::Object{{"beta_fast", 32}, {"beta_slow", 1}, {"truncate", true}}));
    return config;
}

std::string differenceOf(const std::string& key, const Json& found, const Json& needed) {
    return fmt::format("{} is {}, not {}", key, toText(found), toText(needed));
}

/// What one side's settings give on the other side, and what keeps them from fitting.
struct Translation {
    Json values = Json::Object();
    std::vector<std::string> misfits;
    /// The cases that were chosen speak of these args.
    std::set<std::string> coveredArgs;
};

enum class Towards : std::uint8_t { Config, Args };

std::vector<std::string> misfitsOf(const Json& required, const Json& given) {
    std::vector<std::string> misfits;
    for (const auto& [key, needed] : required.object())
        if (!isSameSetting(valueAt(given, key), needed))
            misfits.push_back(differenceOf(key, valueAt(given, key), needed));
    return misfits;
}

void copyValues(const SettingCase& chosen, const Json& given, Towards towards, Translation& result) {
    std::map<std::string, std::string> originOf;
    for (const auto& [arg, key] : chosen.copied.object()) {
        const auto [from, to] =
            towards == Towards::Config ? std::pair(arg, key.string()) : std::pair(key.string(), arg);
        const Json& value = valueAt(given, from);
        if (const auto [origin, isNew] = originOf.emplace(to, from);
            !isNew && !isSameSetting(valueAt(result.values, to), value))
            result.misfits.push_back(fmt::format("{} is {}, not the same as {}", from, toText(value), origin->second));
        else if (value.isNull() && !given.find(from))
            result.misfits.push_back(fmt::format("{} is not recorded", from));
        setValueAt(result.values, to, value);
        result.coveredArgs.insert(arg);
    }
}

Translation translate(const Mapping& mapping, const Json& given, Towards towards) {
    const auto [from, to] = towards == Towards::Config ? std::pair(&SettingCase::args, &SettingCase::config)
                                                       : std::pair(&SettingCase::config, &SettingCase::args);
    Translation result;
    for (const std::vector<SettingCase>& cases : mapping.settings) {
        const SettingCase& chosen = *std::ranges::min_element(
            cases, {}, [&, from = from](const SettingCase& each) { return misfitsOf(each.*from, given).size(); });
        std::ranges::move(misfitsOf(chosen.*from, given), std::back_inserter(result.misfits));
        for (const auto& [key, value] : (chosen.*to).object())
            setValueAt(result.values, key, value);
        for (const auto& [key, value] : chosen.args.object())
            result.coveredArgs.insert(key);
        copyValues(chosen, given, towards, result);
    }
    return result;
}

} // namespace

bool isSameSetting(const Json& a, const Json& b) {
    if (a.isNumber() && b.isNumber())
        return std::abs(a.number() - b.number()) <= 1e-9 * std::abs(b.number());
    return (a.isNull() ? Json(false) : a) == (b.isNull() ? Json(false) : b);
}

Json argsFor(const Model& model, const Family& trainer) {
    const Mapping& mapping = mappingOf(model.spec ? model.family : nullptr, trainer, model.whyUnknown);
    const Translation result =
        translate(mapping, withDefaults(withPlainRope(model.spec->settings), mapping.defaults), Towards::Args);
    if (!result.misfits.empty())
        refuse("{} has no counterpart of this {} model: in its config.json, {}", trainer.name, model.family->name,
               join(result.misfits, "; "));
    return result.values;
}

Json configFor(const Json& args, const Family& trainer) {
    const Json given = withDefaults(withDefaults(args, trainer.neutralArgs), trainer.absentArgs);
    std::optional<Translation> best;
    const Family* closest = nullptr;
    for (const Family& family : families()) {
        const auto mapping = family.mappingByTrainer.find(trainer.name);
        if (mapping == family.mappingByTrainer.end())
            continue;
        Translation each = translate(mapping->second, given, Towards::Config);
        for (const auto& [key, neutral] : trainer.neutralArgs.object())
            if (!each.coveredArgs.contains(key) && !isSameSetting(given[key], neutral))
                each.misfits.push_back(differenceOf(key, given[key], neutral));
        // Mistral without a window is Llama.
        if (!best || std::pair(each.misfits.size(), !family.extends.empty()) <
                         std::pair(best->misfits.size(), !closest->extends.empty())) {
            best = std::move(each);
            closest = &family;
        }
    }
    if (!best->misfits.empty())
        refuse(
            "no model of transformers that Shardscope knows computes what this run did. The closest is {}, but in the "
            "run's args, {}",
            closest->name, join(best->misfits, "; "));
    return withDefaults(
        Json::Object{{"architectures", Json::Array{closest->mappingByTrainer.at(trainer.name).architecture}},
                     {"model_type", closest->modelTypes.front()}},
        best->values);
}

void requireSameFunction(const Json& args, const Model& model, const Family& trainer) {
    std::vector<std::string> misfits;
    const Json needed = withDefaults(argsFor(model, trainer), trainer.neutralArgs);
    for (const auto& [key, value] : needed.object())
        if (args.find(key) && std::ranges::count(trainer.looseArgs, key) == 0 && !isSameSetting(args[key], value))
            misfits.push_back(differenceOf(key, args[key], value));
    if (!misfits.empty())
        refuse("the run did not compute the {} model of {}: in the run's args, {}", model.family->name,
               model.configFile.string(), join(misfits, "; "));
}

} // namespace shardscope
