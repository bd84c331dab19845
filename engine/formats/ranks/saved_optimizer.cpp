#include "engine/formats/ranks/saved_optimizer.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/ranks/flat_units.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

std::string textOfKey(const py::Value& key) {
    return toText(py::describe(key));
}

} // namespace

void SavedOptimizer::listParameters() {
    for (std::size_t group = 0; group < groups.elements().size(); ++group) {
        const py::List& keys = groups.elements()[group].at("params").elements();
        const py::Value& names = groups.elements()[group]["param_names"];
        for (std::size_t index = 0; index < keys.size(); ++index) {
            const py::Value& name =
                names.isSequence() && names.elements().size() == keys.size() ? names.elements()[index] : keys[index];
            if (!m_indices.emplace(textOfKey(keys[index]), parameters.size()).second)
                refuse("its optimizer lists the parameter {} twice", textOfKey(keys[index]));
            parameters.push_back({keys[index], group, name.isString() ? asInStateDict(name.string()) : ""});
        }
    }
}

void SavedOptimizer::add(LayoutBuilder& builder, FileId file, const py::Value& stateDict) {
    if (!isOptimizerStateDict(stateDict)) {
        whyUnusable = fmt::format("{} does not hold `state` and `param_groups`", builder.layout.files[file].name);
        return;
    }
    if (groups.isNone()) {
        groups = stateDict["param_groups"];
        listParameters();
    }
    const py::List& own = stateDict["param_groups"].elements();
    if (!std::ranges::equal(own, groups.elements(), [](const py::Value& a, const py::Value& b) {
            return a.at("params").elements().size() == b.at("params").elements().size();
        })) {
        whyUnusable = "the ranks' optimizers have different parameters";
        return;
    }
    for (std::size_t group = 0; group < own.size(); ++group)
        if (const py::Value& rate = groups.elements()[group]["lr"];
            py::scalarOf(own[group]["lr"]) != py::scalarOf(rate))
            refuse("its learning rate is {}, and an earlier rank's {}, so they are of different saves",
                   textOfKey(own[group]["lr"]), textOfKey(rate));
    for (const auto& [key, state] : stateDict["state"].items()) {
        const auto index = m_indices.find(textOfKey(key));
        if (index == m_indices.end() || !state.isMapping())
            whyUnusable = fmt::format("the state under {} belongs to no parameter of a group", textOfKey(key));
        else if (state.truth())
            addState(builder, file, parameters[index->second], state);
    }
}

void SavedOptimizer::addState(LayoutBuilder& builder, FileId file, SavedParameter& parameter, const py::Value& state) {
    if (!parameter.scalars.isNone() && stepOf(state["step"]) != stepOf(parameter.scalars["step"]))
        refuse("its optimizer is at step {}, and an earlier rank's at step {}, so they are of different saves",
               stepOf(state["step"]).value_or(0), stepOf(parameter.scalars["step"]).value_or(0));
    py::Items scalars;
    for (const auto& [key, value] : state.items()) {
        const std::string& role = key.string();
        if (value.isTensor() ? value.tensor().shape.empty() || role == "step" : !holdsTensor(value)) {
            scalars.emplace_back(key, value);
            continue;
        }
        try {
            if (!role::isMoment(role))
                refuse("that name stands for something else");
            const RankValue held = rankValueOf(value);
            auto moment = std::ranges::find(parameter.moments, role, &SavedMoment::role);
            if (moment == parameter.moments.end()) {
                moment = parameter.moments.insert(moment, {role, held.dtype});
                if (!held.sharding.isPlain())
                    moment->sharded.emplace(held.shape, held.dtype, held.sharding);
            }
            if (moment->sharded)
                moment->sharded->add(builder, file, held);
            else if (held.dtype != moment->dtype || !value.tensor().contiguous())
                refuse("its type or its strides are not those of the other ranks");
            else
                moment->locals.push_back(
                    {builder.layout.files[file].rank, builder.addressOf(file, value.tensor()), held.shape});
        } catch (const Error& error) {
            whyUnusable = fmt::format("the {} of parameter {} in {}: {}", role, textOfKey(parameter.key),
                                      builder.layout.files[file].name, error.what());
        }
    }
    if (parameter.scalars.isNone())
        parameter.scalars = py::makeDict(std::move(scalars));
}

} // namespace shardscope::ranks
