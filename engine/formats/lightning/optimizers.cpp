// A single file has a list of optimizers, whose state is saved by number. Most strategies count the optimizer's own
// parameters. FSDP counts the model's, and sorts each group by those numbers.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/lightning/saved.h"
#include "engine/support/text.h"

#include <algorithm>
#include <map>

namespace shardscope::lightning {
namespace {

constexpr std::size_t mostOptimizers = 256;

/// Returns the numbers group by group, or nothing if the parameters are saved by name.
std::vector<Index> numbersIn(const py::Value& optimizer) {
    std::vector<Index> numbers;
    for (const py::Value& group : optimizer.at("param_groups").elements()) {
        for (const py::Value& key : group.at("params").elements()) {
            if (key.kind() != py::Kind::Int)
                return {};
            numbers.push_back(key.integer());
        }
    }
    return numbers;
}

/// An optimizer's own numbers count up from 0. FSDP1 also leaves its name among the modules' versions.
bool countsModel(const py::Value& optimizer, const py::Value& attributes) {
    const std::vector<Index> numbers = numbersIn(optimizer);
    for (Index position = 0; position < std::ssize(numbers); ++position)
        if (numbers[position] != position)
            return true;
    const py::Value& versions = attributes["_metadata"];
    return !numbers.empty() && versions.isMapping() && std::ranges::any_of(versions.items(), [](const auto& item) {
        return item.first.isString() && item.first.string().ends_with("_fsdp_wrapped_module");
    });
}

/// The state dict has the parameters in the model's order, with buffers among them. The numbers name them only if
/// there is one way to fit their shapes in, so the earliest and the latest fit must agree.
std::map<Index, std::string> namesOfNumbers(const py::Value& optimizer, const NamedValues& module, TensorTable& table) {
    std::map<Index, std::optional<Shape>> shapes;
    for (const Index number : numbersIn(optimizer))
        shapes[number];
    for (const auto& [key, state] : optimizer.at("state").items())
        for (const auto& [name, value] : state.items())
            if (value.isTensor() && !value.tensor().shape.empty() && shapes.contains(key.integer()))
                shapes[key.integer()] = value.tensor().shape;
    std::vector<const Tensor*> candidates;
    for (const auto& [name, value] : module)
        if (const Tensor* tensor = table.find(name); tensor && tensor->name == name && isFloating(tensor->weightType()))
            candidates.push_back(tensor);
    const Index count = std::ssize(candidates);
    if (shapes.empty() || shapes.begin()->first < 0 || shapes.rbegin()->first >= count)
        return {};
    const auto misfits = [&](Index position, const std::optional<Shape>& shape) {
        return shape && candidates[position]->shape != *shape;
    };
    // A parameter's position is its number plus the buffers before it.
    std::map<Index, Index> fewest;
    Index buffers = 0;
    for (const auto& [number, shape] : shapes) {
        while (number + buffers < count && misfits(number + buffers, shape))
            ++buffers;
        if (number + buffers >= count)
            return {};
        fewest[number] = buffers;
    }
    std::map<Index, std::string> names;
    buffers = count - 1 - shapes.rbegin()->first;
    for (auto at = shapes.rbegin(); at != shapes.rend(); ++at) {
        while (misfits(at->first + buffers, at->second))
            --buffers;
        if (buffers != fewest.at(at->first))
            return {};
        names[at->first] = candidates[at->first + buffers]->name;
    }
    return names;
}

/// Gives the optimizer's state dict with these names for each group, or without any. Those that it recorded itself are
/// in its own order, which FSDP's numbers are not.
py::Value withNames(const py::Value& optimizer, const std::map<Index, std::string>& names) {
    py::List groups;
    for (const py::Value& group : optimizer.at("param_groups").elements()) {
        py::List own;
        for (const py::Value& key : names.empty() ? py::List() : group.at("params").elements())
            own.emplace_back(names.at(key.integer()));
        groups.push_back(names.empty() ? group.without({"param_names"})
                                       : group.with("param_names", py::makeList(std::move(own))));
    }
    return optimizer.with("param_groups", py::makeList(std::move(groups)));
}

/// Puts each group's given names in the model's order, as FSDP has sorted their state.
void sortAsModel(GroupNames& groups, TensorTable& table) {
    for (std::vector<std::string>& names : groups)
        std::ranges::stable_sort(names, {}, [&](const std::string& name) {
            return table.find(name) ? table.indexOf(name) : std::size_t{0};
        });
}

/// A tensor has the state of one optimizer, so this tries on a copy of the table whether a further one would claim it.
bool trainsAgain(LayoutBuilder& builder, const UnshardedOptimizer& optimizer) {
    TensorTable table = builder.tensors;
    const std::size_t findings = builder.layout.findings.size();
    const std::vector<NamedGroup> groups = addOptimizerState(builder, table, optimizer);
    builder.layout.findings.resize(findings);
    return std::ranges::any_of(groups, [&](const NamedGroup& group) {
        return std::ranges::any_of(group.members,
                                   [&](const std::string& name) { return table.find(name)->group.has_value(); });
    });
}

UnshardedOptimizer withoutNames(const UnshardedOptimizer& optimizer) {
    py::List groups;
    for (const py::Value& group : optimizer.stateDict.at("param_groups").elements())
        groups.push_back(group.with("param_names", py::makeList({py::Value()})));
    return {.stateDict = optimizer.stateDict.with("param_groups", py::makeList(std::move(groups))),
            .label = optimizer.label};
}

} // namespace

void readOptimizers(LayoutBuilder& builder) {
    TrainingState& state = builder.layout.state;
    const auto details = std::make_shared<FileDetails>();
    builder.layout.details = details;
    const py::Value model = readTorchFile(ByteSource(*builder.layout.files.front().location.open())).root["state_dict"];
    if (model.kind() == py::Kind::Object && model.isMapping())
        details->moduleAttributes = model.node()->call->state;
    const py::Value saved = state.other[optimizersKey];
    if (!model.isMapping() || !saved.isSequence() || !saved.truth() ||
        !std::ranges::all_of(saved.elements(), isOptimizerStateDict))
        return;
    state.other = state.other.without({optimizersKey});
    const GroupNames given = builder.options.names.empty() ? GroupNames() : parseGroupNames(builder.options.names);
    std::size_t total = 0;
    for (const py::Value& optimizer : saved.elements())
        total += optimizer.at("param_groups").elements().size();
    if (!given.empty() && given.size() != total)
        refuse("it has {}, and names are given for {}", counted(static_cast<Index>(total), "optimizer group"),
               given.size());

    // ModelParallelStrategy saves a plain dict, and its numbers can look like an optimizer's own.
    bool hasLostOrder = model.kind() == py::Kind::Dict && !numbersIn(saved.elements().front()).empty();
    bool isOrdered = true;
    if (saved.elements().size() > mostOptimizers)
        refuse("it has more than {} optimizers, which is the limit", mostOptimizers);
    for (std::size_t index = 0; index < saved.elements().size(); ++index) {
        UnshardedOptimizer optimizer{.stateDict = saved.elements()[index],
                                     .module = flattenStateDict(model),
                                     .label = saved.elements().size() > 1 ? fmt::format("{}.", index) : ""};
        for (const py::Value& group : optimizer.stateDict.at("param_groups").elements()) {
            if (!given.empty())
                optimizer.names.push_back(given[details->savedKeys.size()]);
            details->savedKeys.push_back(group.at("params").elements());
            details->optimizerOfGroup.push_back(index);
        }
        if (countsModel(optimizer.stateDict, details->moduleAttributes.value_or(py::Value()))) {
            hasLostOrder = true;
            optimizer.stateDict =
                withNames(optimizer.stateDict, namesOfNumbers(optimizer.stateDict, optimizer.module, builder.tensors));
            sortAsModel(optimizer.names, builder.tensors);
        }
        if (index > 0 && trainsAgain(builder, optimizer))
            optimizer = withoutNames(optimizer);
        const std::vector<NamedGroup> groups = addOptimizerState(builder, builder.tensors, optimizer);
        isOrdered = isOrdered && state.groupEvidence == GroupEvidence::Order;
        addGroups(builder, groups);
    }
    state.groupEvidence = isOrdered && !hasLostOrder ? GroupEvidence::Order : GroupEvidence::Members;
}

} // namespace shardscope::lightning
