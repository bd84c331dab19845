#include "engine/formats/common/parameter_order.h"

#include "engine/support/text.h"

namespace shardscope {

bool layersAscend(const std::vector<std::string>& names) {
    std::unordered_map<std::string, std::string_view> previous;
    return std::ranges::none_of(names, [&](const std::string& name) {
        return naturalLess(name, std::exchange(previous[withoutDigits(name)], name));
    });
}

GroupEvidence evidenceOf(const std::vector<NamedGroup>& groups, TensorTable& model) {
    for (const NamedGroup& group : groups) {
        std::vector<std::size_t> positions;
        for (const std::string& name : group.members)
            if (const Tensor* tensor = model.find(name); tensor && tensor->name == name)
                positions.push_back(model.indexOf(name));
        if (!std::ranges::is_sorted(positions) || !layersAscend(group.members))
            return GroupEvidence::Members;
    }
    return GroupEvidence::Order;
}

void regroup(LayoutBuilder& builder, const GroupNames& names) {
    if (!builder.layout.whole())
        return;
    TrainingState& state = builder.layout.state;
    std::deque<Tensor>& tensors = builder.tensors.all();
    const std::vector<ParameterGroup> saved = std::exchange(state.groups, {});
    std::vector<std::optional<int>> savedGroupOf;
    for (Tensor& tensor : tensors)
        savedGroupOf.push_back(std::exchange(tensor.group, std::nullopt));
    for (const std::vector<std::string>& members : names) {
        const std::size_t index = state.groups.size();
        // A group without members keeps the settings that were saved in its place.
        state.groups.push_back(index < saved.size()
                                   ? ParameterGroup{saved[index].hyperparameters, {}, saved[index].step}
                                   : ParameterGroup());
        ParameterGroup& group = state.groups.back();
        std::optional<int> first;
        for (const std::string& name : members) {
            Tensor* tensor = builder.tensors.find(name);
            if (!tensor || tensor->group)
                refuse("--names lists {}{}", name, tensor ? " twice" : ", which is not in the model");
            const std::optional<int> own = savedGroupOf[builder.tensors.indexOf(name)];
            if ((!saved.empty() && !own) || tensor->kind == TensorKind::Buffer || !isFloating(tensor->weightType()))
                refuse("--names lists {}, which the checkpoint's optimizer does not train", name);
            if (own && !first) {
                first = own;
                group = {saved[*own].hyperparameters, {}, saved[*own].step};
            }
            if (own != first && py::describe(saved[*own].hyperparameters) != py::describe(group.hyperparameters))
                refuse("--names puts {} and {} in one group, and they were trained with different hyperparameters",
                       members.front(), name);
            builder.addToGroup(static_cast<int>(index), *tensor);
        }
    }
    std::vector<std::string> omitted;
    for (std::size_t index = 0; index < tensors.size(); ++index)
        if (savedGroupOf[index] && !tensors[index].group)
            omitted.push_back(tensors[index].name);
    if (!omitted.empty())
        refuse("--names leaves out {}, which the checkpoint's optimizer trains", joinFirst(omitted));
    state.groupEvidence = GroupEvidence::Order;
}

std::optional<Finding> unprovenGroups(const Layout& layout, bool hasGroups, GroupEvidence needed) {
    const GroupEvidence evidence = hasGroups ? layout.state.groupEvidence : GroupEvidence::None;
    if (evidence <= needed)
        return std::nullopt;
    return Finding{
        .code = "unproven_order",
        .message = fmt::format(
            "DeepSpeed loads {} by position, and {}", needed == GroupEvidence::Order ? "parameters" : "groups",
            evidence == GroupEvidence::None
                ? "the source does not record which parameters each optimizer group holds, or in what order"
                : "the source's optimizer lists them in another order than its model, as FSDP1 does with flat "
                  "parameters"),
        .advice = "Give a checkpoint of the loading run with --like, or the config.json of a known model with --model. "
                  R"(Or give the run's parameter names, group by group and in order, with --names: )"
                  R"({"groups": [["embed.weight", "fc.weight"], ["fc.bias"]]}.)"};
}

} // namespace shardscope
