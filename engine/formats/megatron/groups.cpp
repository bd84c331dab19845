#include "engine/formats/megatron/groups.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/common_state.h"

namespace shardscope::megatron {
namespace {

/// Apex and the distributed optimizer count in the groups, and PyTorch in the state. Each keeps what the other has
/// left.
std::optional<Index> adamStepOf(const py::List& optimizers) {
    std::optional<Index> step;
    for (const py::Value& optimizer : optimizers) {
        const py::Value& inner = innerStateOf(optimizer);
        for (const py::Value& group :
             inner["param_groups"].isSequence() ? inner["param_groups"].elements() : py::List())
            step = std::max(step, stepOf(group["step"]));
        if (const py::Value& state = inner["state"]; state.isMapping() && state.truth())
            step = std::max({step, stepOf(state["common_step"]), stepOf(state.items().front().second["step"])});
    }
    return step;
}

/// Returns nothing unless the rule explains the saved groups, and has one for each parameter.
std::optional<std::vector<NamedGroup>> groupsByRule(const py::List& saved, const std::vector<const Tensor*>& parameters,
                                                    const py::Value& args) {
    std::vector<NamedGroup> groups;
    std::map<GroupKind, std::size_t> indices;
    for (const py::Value& group : saved) {
        const std::optional<GroupKind> kind = kindOfGroup(group);
        if (!kind || !args["rmsnorm_weight_decay_mult"].isNone())
            return std::nullopt;
        if (const auto [index, isNew] = indices.try_emplace(*kind, groups.size()); isNew)
            groups.push_back({group});
        else if (py::describe(group["max_lr"]) != py::describe(groups[index->second].hyperparameters["max_lr"]))
            return std::nullopt;
    }
    for (const Tensor* parameter : parameters) {
        const auto index = indices.find(kindOfParameter(*parameter, args));
        if (index == indices.end())
            return std::nullopt;
        groups[index->second].members.push_back(parameter->name);
    }
    return groups;
}

} // namespace

GroupKind kindOfParameter(const Tensor& tensor, const py::Value& args) {
    const bool isHeadNorm =
        tensor.name.find("q_layernorm.") != std::string::npos || tensor.name.find("k_layernorm.") != std::string::npos;
    return {(tensor.shape.size() != 1 && !tensor.name.ends_with(".bias")) ||
                (isHeadNorm && args["apply_wd_to_qk_layernorm"].truth()),
            isVocabulary(tensor.name) && !args["decoupled_lr"].isNone()};
}

std::optional<GroupKind> kindOfGroup(const py::Value& group) {
    const std::optional<double> decay = py::scalarOf(group["wd_mult"]);
    if ((decay != 0 && decay != 1) || py::scalarOf(group["lr_mult"]).value_or(1) != 1)
        return std::nullopt;
    return GroupKind{decay == 1, group["is_decoupled_lr"].truth() ||
                                     (group.find("default_config") && !group["default_config"].truth())};
}

void readGroups(LayoutBuilder& builder, const py::List& optimizers) {
    TrainingState& state = builder.layout.state;
    std::vector<const Tensor*> parameters;
    for (Tensor& tensor : builder.tensors.all()) {
        if (isBuffer(tensor.name))
            tensor.kind = TensorKind::Buffer;
        if (std::ranges::any_of(tensor.contents, [](const Content& content) { return content.role != role::weight; }))
            parameters.push_back(&tensor);
    }
    if (parameters.empty())
        return;
    py::List saved;
    for (const py::Value& optimizer : optimizers)
        if (const py::Value& groups = innerStateOf(optimizer)["param_groups"]; groups.isSequence())
            for (const py::Value& group : groups.elements())
                saved.push_back(group.without({"params", "step", "is_expert_parallel"}));
    std::optional<std::vector<NamedGroup>> groups = groupsByRule(saved, parameters, state.other["args"]);
    const GroupEvidence evidence = groups ? GroupEvidence::Members : GroupEvidence::None;
    if (!groups) {
        NamedGroup& all = groups.emplace(1, NamedGroup{saved.empty() ? py::makeDict() : saved.front()}).front();
        for (const Tensor* parameter : parameters)
            all.members.push_back(parameter->name);
        if (saved.size() > 1) {
            all.hyperparameters = all.hyperparameters.without({"lr", "weight_decay", "lr_mult", "wd_mult"});
            builder.report({.severity = Severity::Warning,
                            .code = "groups_unknown",
                            .message = fmt::format("the members of the optimizer's {} groups are not recorded, so no "
                                                   "parameter's learning rate and weight decay are known",
                                                   saved.size())});
        }
    }
    const std::optional<Index> step = adamStepOf(optimizers);
    for (NamedGroup& group : *groups)
        group.step = step ? step : state.step;
    addGroups(builder, *groups);
    state.groupEvidence = evidence;
}

} // namespace shardscope::megatron
