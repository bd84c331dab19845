#include "engine/models/family.h"

#include "engine/support/resource.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <utility>

namespace shardscope {

std::vector<Resource> familyFiles();

namespace {

constexpr Index maxExperts = 100'000;

/// A misspelt key would otherwise be ignored, and so change the model.
template <class T>
T parseStrictly(const Json& json) {
    refuseUnknownKeys(json, detail::namesOf<T>());
    return fromJson<T>(json);
}

ModuleMember parseMember(const Json& json, const Family& family) try {
    const auto member = parseStrictly<ModuleMember>(json);
    if (member.name.empty() || member.shape.has_value() != member.module.empty())
        refuse(R"(it needs a "name", and either a "shape" or a "module")");
    if (!member.shape && !family.membersByModule.contains(member.module))
        refuse("no module '{}' is defined above it", member.module);
    if (!member.layers.empty() + !member.experts.empty() > (member.shape ? 0 : 1))
        refuse(R"(only a module repeats, by either "layers" or "experts")");
    if (member.tiedTo.empty() != member.tiedIf.empty() || (!member.shape && !member.tiedTo.empty()))
        refuse(R"(only a parameter is tied, by both "tied_to" and "tied_if")");
    return member;
} catch (const Error& error) {
    refuse("the member {}: {}", toText(json), error.what());
}

std::shared_ptr<const RE2> patternOf(std::string_view key, const std::string& text) {
    auto pattern = std::make_shared<const RE2>(text, RE2::Quiet);
    if (!pattern->ok())
        refuse(R"("{}" cannot be used: {})", key, pattern->error());
    return pattern;
}

/// A module that replaces one of the parent's takes its place, after the new modules that are listed above it.
Json modulesOf(const Json& parent, const Json& own) {
    Json modules = Json::Object();
    auto next = own.object().begin();
    for (const auto& [name, members] : parent.object()) {
        if (!own.find(name))
            modules.set(name, members);
        while (!modules.find(name))
            modules.object().push_back(*next++);
    }
    modules.object().insert(modules.object().end(), next, own.object().end());
    return modules;
}

/// A family has only the mappings that its own file lists, as its settings may differ from its parent's in any way.
void inheritMappings(Json& mappings, const Json& parent) {
    for (auto& [trainer, mapping] : mappings.object()) {
        for (const char* section : {"defaults", "settings", "tensors"}) {
            Json merged = parent[trainer][section];
            if (const Json* own = mapping.find(section))
                for (const auto& [key, value] : own->object())
                    merged.set(key, value);
            mapping.set(section, std::move(merged));
        }
    }
}

Mapping parseMapping(const Json& json) {
    refuseUnknownKeys(json, {"architecture", "defaults", "settings", "tensors"});
    Mapping mapping{json["architecture"].string(),
                    json["defaults"].isNull() ? Json::Object() : json["defaults"].object()};
    for (const auto& [name, cases] : json["settings"].object()) {
        if (cases.array().empty())
            continue;
        mapping.settings.emplace_back();
        std::ranges::transform(cases.array(), std::back_inserter(mapping.settings.back()), parseStrictly<SettingCase>);
    }
    for (const auto& [name, module] : json["tensors"].object()) {
        mapping.tensors.push_back(module.isString() ? MappedModule{.of = {module.string()}}
                                                    : parseStrictly<MappedModule>(module));
        mapping.tensors.back().name = name;
    }
    return mapping;
}

void inherit(Family& family, const Family& parent) {
    inheritMappings(family.mappings, parent.mappings);
    for (const auto keys : {&Family::aliases, &Family::defaults, &Family::fixed})
        for (const Json own = std::exchange(family.*keys, parent.*keys); const auto& [key, value] : own.object())
            (family.*keys).set(key, value);
    family.modules = modulesOf(parent.modules, family.modules);
    family.recomputed = family.recomputed.empty() ? parent.recomputed : family.recomputed;
    auto rules = fromJson<std::optional<Json::Array>>(family.ruleFile["rules"]).value_or(Json::Array());
    if (const Json* inherited = parent.ruleFile.find("rules"))
        rules.insert(rules.end(), inherited->array().begin(), inherited->array().end());
    family.ruleFile.set("rules", std::move(rules));
}

} // namespace

Renaming::Renaming(const Json& replacements) {
    for (const auto& [pattern, replacement] : replacements.object())
        m_replacements.emplace_back(patternOf(pattern, pattern), replacement.string());
}

std::string Renaming::operator()(std::string name) const {
    for (const auto& [pattern, replacement] : m_replacements)
        RE2::Replace(&name, *pattern, replacement);
    return name;
}

std::vector<ExpertPart> Family::expertsIn(const std::string& name, const Shape& shape) const {
    static const RE2 fused(R"((.*)\.mlp\.experts\.(gate_up|down)_proj)");
    std::string layer;
    std::string kind;
    if (!savedExperts || shape.size() != 3 || !RE2::FullMatch(name, fused, &layer, &kind))
        return {};
    const std::vector<std::string>& matrices = kind == "down" ? savedExperts->down : savedExperts->gateUp;
    const Index rows = shape[1] / std::ssize(matrices);
    if (rows * std::ssize(matrices) != shape[1] || shape[0] > maxExperts)
        refuse("{} has the shape {}, which is not that of up to {} stacked experts", name, formatShape(shape),
               formatCount(maxExperts));
    std::vector<ExpertPart> parts;
    for (Index expert = 0; expert < shape[0]; ++expert)
        for (Index matrix = 0; matrix < std::ssize(matrices); ++matrix)
            parts.push_back(
                {fmt::format("{}.{}.experts.{}.{}.weight", layer, savedExperts->module, expert, matrices[matrix]),
                 {{expert, matrix * rows, 0}, {1, rows, shape[2]}}});
    return parts;
}

Family parseFamily(std::string_view text, std::string_view origin, const std::vector<Family>& others) {
    const Json file = parseJson(text, origin);
    try {
        refuseUnknownKeys(file, {"version", "family", "rules"});
        if (file["version"] != Json(1) || !file["family"]["name"].isString())
            refuse(R"(a family file needs "version": 1, and a "family" section with a "name")");
        auto family = parseStrictly<Family>(file["family"]);
        patternOf("detect", family.detect);
        patternOf("recomputed", family.recomputed);
        patternOf("unused", family.unused);
        family.savedNameOf = Renaming(family.savedNames);
        for (const Json& names : family.olderNames.array())
            family.olderNamesOf.emplace_back(names);
        if (const auto& experts = family.savedExperts;
            experts && (experts->module.empty() || experts->gateUp.empty() || experts->down.empty()))
            refuse(R"("saved_experts" needs "module", "gate_up" and "down")");
        family.ruleFile = file;
        if (const auto parent = std::ranges::find(others, family.extends, &Family::name); parent != others.end())
            inherit(family, *parent);
        else if (!family.extends.empty())
            refuse("it extends '{}', and no family has that name", family.extends);
        family.plainNameOf = Renaming(family.plainNames);
        for (const auto& [trainer, mapping] : family.mappings.object())
            family.mappingByTrainer.emplace(trainer, parseMapping(mapping));
        for (const auto& [name, members] : family.modules.object()) {
            std::vector<ModuleMember> parsed;
            for (const Json& member : members.array())
                parsed.push_back(parseMember(member, family));
            if (!family.membersByModule.emplace(name, std::move(parsed)).second)
                refuse("the module '{}' is defined twice", name);
        }
        return family;
    } catch (const Error& error) {
        refuse("{}: {}", origin, error.what());
    }
}

const std::vector<Family>& families() {
    static const std::vector<Family> all = [] {
        std::vector<Family> parsed;
        std::multimap<std::string, Resource> byParent;
        for (const Resource& file : familyFiles())
            byParent.emplace(
                fromJson<std::optional<std::string>>(parseJson(file.content, file.name)["family"]["extends"])
                    .value_or(""),
                file);
        const auto parseChildrenOf = [&](const std::string& parent) {
            while (const auto child = byParent.extract(parent))
                parsed.push_back(parseFamily(child.mapped().content, child.mapped().name, parsed));
        };
        parseChildrenOf("");
        // A file that is still left at the end extends no family, which parsing it says.
        for (std::size_t next = 0; !byParent.empty(); ++next)
            parseChildrenOf(std::string(next < parsed.size() ? parsed[next].name : byParent.begin()->first));
        std::ranges::sort(parsed, std::greater(), &Family::priority);
        return parsed;
    }();
    return all;
}

const Family* familyOf(std::string_view modelType) {
    for (const Family& family : families())
        if (std::ranges::count(family.modelTypes, modelType) > 0)
            return &family;
    return nullptr;
}

const Family& familyNamed(std::string_view name) {
    const auto found = std::ranges::find(families(), name, &Family::name);
    if (found == families().end())
        refuse("there is no family '{}'", name);
    return *found;
}

const Mapping& mappingOf(const Family* family, const Family& trainer, const std::string& whyUnknown) {
    if (family && family->mappingByTrainer.contains(trainer.name))
        return family->mappingByTrainer.at(trainer.name);
    std::vector<std::string> mapped;
    for (const Family& each : families())
        if (each.mappingByTrainer.contains(trainer.name))
            mapped.push_back(each.name);
    std::ranges::sort(mapped);
    refuse("the names of {} are known for {}, and {}", trainer.name, join(mapped, ", "),
           family ? "not for " + family->name : "the config.json is of none of them: " + whyUnknown);
}

void refuseUnknownKeys(const Json& json, const std::vector<std::string>& known) {
    for (const auto& [key, value] : json.object())
        if (std::ranges::find(known, key) == known.end())
            refuse("the key '{}' is unknown; the keys are {}", key, join(known, ", "));
}

} // namespace shardscope
