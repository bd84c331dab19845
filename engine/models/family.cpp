#include "engine/models/family.h"

#include "engine/layout/layout.h"
#include "engine/support/resource.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {

std::vector<Resource> familyFiles();

namespace {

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

class SpecBuilder {
public:
    SpecBuilder(const Family& family, Json config) : m_family(family), m_config(std::move(config)) {
        for (const auto& [key, alias] : family.aliases.object())
            if (const Json value = m_config[alias.string()]; !value.isNull())
                m_config.set(key, value);
        for (const auto& [key, value] : family.defaults.object())
            if (m_config[key].isNull())
                m_config.set(key, value.isString() ? sizeOf(value.string()) : value);
    }

    void addModule(const std::string& module, const std::string& prefix, Index layer, Index expert) {
        for (const ModuleMember& member : m_family.membersByModule.at(module)) {
            if ((!member.onlyIf.empty() && !isMet(member.onlyIf, layer)) ||
                (!member.unless.empty() && isMet(member.unless, layer)))
                continue;
            const std::string name = prefix + member.name;
            const bool isLayer = !member.layers.empty();
            if (member.shape)
                addParameter(member, {name, {}, layer, expert});
            else if (!isLayer && member.experts.empty())
                addModule(member.module, name + '.', layer, expert);
            else
                for (Index at = 0, count = sizeOf(isLayer ? member.layers : member.experts); at < count; ++at)
                    addModule(member.module, fmt::format("{}.{}.", name, at), isLayer ? at : layer,
                              isLayer ? expert : at);
        }
    }

    ModelSpec spec;

private:
    void addParameter(const ModuleMember& member, ParameterSpec parameter) {
        for (const std::string& size : *member.shape)
            parameter.shape.push_back(sizeOf(size));
        if (!member.tiedTo.empty()) {
            const auto source = std::ranges::find(spec.parameters, member.tiedTo, &ParameterSpec::name);
            if (source == spec.parameters.end() || source->shape != parameter.shape)
                refuse("{} is tied to {}, which is no earlier parameter of its shape", parameter.name, member.tiedTo);
            spec.ties.push_back({parameter.name, member.tiedTo, member.tiedIf, isMet(member.tiedIf, parameter.layer)});
            if (spec.ties.back().holds)
                return source->aliases.push_back(parameter.name);
        }
        if (std::ssize(spec.parameters) == maxTensors)
            refuse("it has more than {} parameters", formatCount(maxTensors));
        spec.parameters.push_back(std::move(parameter));
    }

    bool isMet(const std::string& condition, Index layer) {
        if (constexpr std::string_view every = "every "; condition.starts_with(every)) {
            const Index interval = sizeOf(condition.substr(every.size()));
            return interval > 0 && (layer + 1) % interval == 0;
        }
        if (!m_config[condition].isBool())
            refuse("'{}' must be true or false, not {}", condition, toText(m_config[condition]));
        return m_config[condition].boolean();
    }

    /// Every layer and expert asks for the same few sizes, so they are remembered.
    Index sizeOf(const std::string& expression) {
        const auto known = m_sizes.find(expression);
        return known != m_sizes.end() ? known->second : m_sizes[expression] = evaluate(expression);
    }

    Index evaluate(std::string_view text) const {
        const std::size_t at = text.find('+') != text.npos ? text.rfind('+') : text.find_last_of("*/");
        if (at != text.npos) {
            const Index left = evaluate(text.substr(0, at));
            const Index right = evaluate(text.substr(at + 1));
            if (text[at] == '/' && right == 0)
                refuse("'{}' divides by zero", text);
            return text[at] == '+'   ? checkedAdd(left, right)
                   : text[at] == '*' ? checkedMultiply(left, right)
                                     : left / right;
        }
        const std::optional<Index> number = parseIndex(text = trimmed(text));
        if (!number && (!m_config[text].isInteger() || m_config[text].integer() < 0))
            refuse("'{}' must be a size, not {}", text, toText(m_config[text]));
        return number ? *number : m_config[text].integer();
    }

    const Family& m_family;
    Json m_config;
    std::map<std::string, Index> m_sizes;
};

} // namespace

ModelSpec Family::specFor(Json config) const try {
    if (!membersByModule.contains("model"))
        refuse("its family lists no parameters");
    SpecBuilder builder(*this, std::move(config));
    builder.addModule("model", "", -1, -1);
    return std::move(builder.spec);
} catch (const Error& error) {
    refuse("the {} model cannot be described: {}", name, error.what());
}

Family parseFamily(std::string_view text, std::string_view origin) {
    const Json file = parseJson(text, origin);
    try {
        refuseUnknownKeys(file, {"version", "family", "rules"});
        if (file["version"] != Json(1) || !file["family"]["name"].isString())
            refuse(R"(a family file needs "version": 1, and a "family" section with a "name")");
        auto family = parseStrictly<Family>(file["family"]);
        if (const RE2 detect(family.detect, RE2::Quiet); !detect.ok())
            refuse(R"("detect" cannot be used: {})", detect.error());
        if (const auto& experts = family.savedExperts;
            experts && (experts->module.empty() || experts->gateUp.empty() || experts->down.empty()))
            refuse(R"("saved_experts" needs "module", "gate_up" and "down")");
        family.ruleFile = file;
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
        for (const Resource& file : familyFiles())
            parsed.push_back(parseFamily(file.content, file.name));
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

void refuseUnknownKeys(const Json& json, const std::vector<std::string>& known) {
    for (const auto& [key, value] : json.object())
        if (std::ranges::find(known, key) == known.end())
            refuse("the key '{}' is unknown; the keys are {}", key, join(known, ", "));
}

} // namespace shardscope
