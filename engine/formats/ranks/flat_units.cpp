#include "engine/formats/ranks/flat_units.h"

#include "engine/support/text.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

constexpr std::string_view fsdpWrapper = "_fsdp_wrapped_module";

} // namespace

std::string asInStateDict(std::string_view name) {
    std::vector<std::string> parts = split(name, '.');
    std::erase_if(parts,
                  [](const std::string& part) { return part == fsdpWrapper || part == "_checkpoint_wrapped_module"; });
    return join(parts, ".");
}

std::vector<std::string> wrappedModulesOf(const py::Value& stateDict) {
    const py::Value attributes =
        stateDict.kind() == py::Kind::Object ? stateDict.node()->call->state.value_or(py::Value()) : py::Value();
    std::vector<std::string> modules;
    if (!attributes["_metadata"].isMapping())
        return modules;
    for (const auto& [key, versions] : attributes["_metadata"].items()) {
        if (key.isString() && key.string().ends_with(fsdpWrapper)) {
            const std::string name = asInStateDict(key.string());
            modules.push_back(name.empty() ? name : name + ".");
        }
    }
    return modules;
}

std::vector<FlatUnit> unitsOf(const std::vector<std::string>& modules, const std::vector<std::string>& parameters) {
    std::unordered_map<std::string_view, std::size_t> indices;
    for (std::size_t index = 0; index < modules.size(); ++index)
        indices[modules[index]] = index;
    std::vector<FlatUnit> units(modules.size());
    for (const std::string& name : parameters) {
        for (std::size_t length = name.size() + 1; length-- > 0;) {
            if (length > 0 && name[length - 1] != '.')
                continue;
            if (const auto found = indices.find(std::string_view(name).substr(0, length)); found != indices.end()) {
                units[found->second].push_back(name);
                break;
            }
        }
    }
    std::erase(units, FlatUnit());
    return units;
}

std::vector<FlatUnit> unitsOfAdapter(const std::vector<std::string>& parameters) {
    std::vector<FlatUnit> units;
    for (const std::string& name : parameters) {
        if (name.find(".lora_") == std::string::npos)
            return {};
        units.push_back({name});
    }
    return units;
}

FlatParameter::FlatParameter(const std::vector<Index>& sizes, Index alignment, Index ranks) {
    Index end = 0;
    for (const Index size : sizes) {
        const Index begin = roundUp(end, alignment);
        end = checkedAdd(begin, size);
        m_places.push_back({begin, end});
    }
    m_share = ceilDiv(end, ranks);
}

Range FlatParameter::heldBy(Index rank, std::size_t tensor) const {
    const Range place = m_places[tensor];
    const Range common = intersect(place, Range{checkedMultiply(rank, m_share), checkedMultiply(rank + 1, m_share)});
    return common.empty() ? Range() : Range{common.begin - place.begin, common.end - place.begin};
}

Index FlatParameter::offsetIn(Index rank, std::size_t tensor) const {
    return std::max<Index>(m_places[tensor].begin - rank * m_share, 0);
}

} // namespace shardscope::ranks
