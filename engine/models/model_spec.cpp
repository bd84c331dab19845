// This works out a family's modules for one config.

#include "engine/models/family.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

constexpr Index maxParameters = 1'000'000;

/// A config names the class that saved it, and only some classes have a head that predicts tokens.
bool generates(const Json& config) {
    static const RE2 heads("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$");
    const Json& classes = config["architectures"];
    return !classes.isArray() || classes.array().empty() || RE2::PartialMatch(classes.array().front().string(), heads);
}

class SpecBuilder {
public:
    SpecBuilder(const Family& family, Json config) : m_family(family), m_config(spec.settings) {
        m_config = std::move(config);
        m_config.set("generates", generates(m_config));
        for (const auto& [key, alias] : family.aliases.object()) {
            const Json* value = &m_config;
            for (const std::string& part : split(alias.string(), '.'))
                value = &(*value)[part];
            if (!value->isNull())
                m_config.set(key, *value);
        }
        for (const auto& [key, value] : family.fixed.object())
            m_config.set(key, value);
        // A size that is null rather than absent means that the model has no such part.
        for (const auto& [key, value] : family.defaults.object())
            if (value.isInteger() ? !m_config.find(key) : m_config[key].isNull())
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
                addParameter(member, {name, {}, layer, expert, {}, member.buffer});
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
        if (std::ssize(spec.parameters) == maxParameters)
            refuse("it has more than {} parameters", formatCount(maxParameters));
        spec.parameters.push_back(std::move(parameter));
    }

    bool isMet(std::string_view condition, Index layer) {
        constexpr std::string_view conjunction = " and ";
        if (const std::size_t at = condition.find(conjunction); at != condition.npos)
            return isMet(condition.substr(0, at), layer) && isMet(condition.substr(at + conjunction.size()), layer);
        const std::string_view word = condition.substr(0, condition.find(' ') + 1);
        const std::string rest(condition.substr(word.size()));
        if (word == "not ")
            return !isMet(rest, layer);
        if (word == "has ")
            return !m_config[rest].isNull() && sizeOf(rest) > 0;
        if (word == "every ")
            return sizeOf(rest) > 0 && (layer + 1) % sizeOf(rest) == 0;
        if (word == "from ")
            return layer >= sizeOf(rest);
        if (word == "in ")
            return std::ranges::count(m_config[rest].array(), Json(layer)) > 0;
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
    Json& m_config;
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

} // namespace shardscope
