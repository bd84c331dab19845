#include "engine/support/yaml.h"

#include "engine/support/error.h"

#include <yaml-cpp/yaml.h>

namespace shardscope {
namespace {

/// Anchors can make a short text stand for any number of values.
constexpr int mostYamlValues = 1'000'000;

Json scalarOf(const YAML::Node& node) {
    const bool isQuoted = node.Tag() == "!";
    if (bool truth = false; !isQuoted && YAML::convert<bool>::decode(node, truth))
        return truth;
    if (std::int64_t integer = 0; !isQuoted && YAML::convert<std::int64_t>::decode(node, integer))
        return integer;
    if (double number = 0; !isQuoted && YAML::convert<double>::decode(node, number))
        return number;
    return node.Scalar();
}

Json jsonOf(const YAML::Node& node, int depth, int& values) {
    if (depth > maxJsonDepth || ++values > mostYamlValues)
        refuse("it is over the limit of {} levels or {} values", maxJsonDepth, mostYamlValues);
    if (node.IsMap()) {
        Json::Object members;
        for (const auto& member : node)
            members.emplace_back(member.first.Scalar(), jsonOf(member.second, depth + 1, values));
        return members;
    }
    if (node.IsSequence()) {
        Json::Array elements;
        for (const YAML::Node& element : node)
            elements.push_back(jsonOf(element, depth + 1, values));
        return elements;
    }
    return node.IsScalar() ? scalarOf(node) : Json();
}

} // namespace

Json parseYaml(const std::string& text, std::string_view origin) try {
    int values = 0;
    return jsonOf(YAML::Load(text), 0, values);
} catch (const std::runtime_error& error) {
    refuse("{}: {}", origin, error.what());
}

} // namespace shardscope
