// This writes the single file, which every strategy but DeepSpeed resumes from at any world size.

#include "engine/formats/common/full_state_dicts.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/lightning/saved.h"

namespace shardscope::lightning {
namespace {

/// State is keyed by name where that is known. FSDP and the other strategies mean different things by a number, whereas
/// FSDP goes by a name and the others by its position in the group.
py::Value addOptimizers(TargetBuilder& builder, FileId file, const FileDetails& details) {
    const Layout& source = builder.source;
    const std::vector<std::size_t> optimizerOf = dcp::optimizersOfGroups(source, details.optimizerOfGroup);
    std::vector<py::Items> states(optimizerOf.back() + 1);
    std::vector<py::List> groups(states.size());
    for (std::size_t index = 0; index < source.state.groups.size(); ++index) {
        const ParameterGroup& group = source.state.groups[index];
        py::List keys;
        for (const std::size_t member : group.members) {
            const Tensor& tensor = source.tensors[member];
            if (tensor.kind == TensorKind::Nameless && details.savedKeys.empty())
                continue;
            keys.push_back(tensor.kind == TensorKind::Nameless ? details.savedKeys.at(index).at(keys.size())
                                                               : py::Value(tensor.name));
            if (const py::Value state = addParameterState(builder, file, tensor); state.truth())
                states[optimizerOf[index]].emplace_back(keys.back(), state);
        }
        const py::Value hyperparameters = hyperparametersOf(builder, group.hyperparameters, index);
        if (!hyperparameters.find("lr") && source.format != "torch")
            refuse(
                "the source does not record the optimizer's hyperparameters, and PyTorch replaces the run's with the "
                "saved ones; give them with --set");
        groups[optimizerOf[index]].push_back(hyperparameters.with("params", py::makeList(std::move(keys))));
    }
    py::List optimizers;
    for (std::size_t index = 0; index < states.size(); ++index)
        optimizers.push_back(py::makeDict({{"state", py::makeDict(std::move(states[index]))},
                                           {"param_groups", py::makeList(std::move(groups[index]))}}));
    return py::makeList(std::move(optimizers));
}

} // namespace

void write(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const auto* details = dynamic_cast<const FileDetails*>(source.details.get());
    if (!details)
        refuse("Lightning's Trainer did not save the source, so it lacks the loops and callbacks that a .ckpt file "
               "resumes from; `merge` writes its weights");
    builder.requireFullTensors();
    builder.target.singleFile = true;
    const FileId file = builder.addFile("checkpoint.ckpt");
    const py::Value module = addModuleStateDict(builder, file);
    module.node()->call->state = details->moduleAttributes;
    py::Value root = source.state.other.with("state_dict", module);
    if (!source.state.groups.empty())
        root = root.with(optimizersKey, addOptimizers(builder, file, *details));
    if (!source.history.empty())
        root = root.with(ownMetadataKey, toText(toJson(OwnMetadata{.edits = source.history})));
    builder.appendArchive(file, root);

    const bool isNameless =
        std::ranges::any_of(source.tensors, [](const Tensor& t) { return t.kind == TensorKind::Nameless; });
    const bool isOrdered = source.state.groups.empty() || source.state.groupEvidence == GroupEvidence::Order;
    builder.require(
        fmt::format("Lightning's ckpt_path, with {} at any world size",
                    isNameless || !isOrdered ? "the strategy that saved the source" : "any strategy but DeepSpeed"));
    if (!isOrdered && source.format != "torch")
        builder.target.obstacles.push_back(
            {.code = "unproven_order",
             .message = "Lightning loads a single file's optimizer state by position, unless it runs FSDP, and the "
                        "source does not prove the order of the parameters",
             .advice = R"(Give the loading run's parameter names, group by group and in order, with --names: )"
                       R"({"groups": [["embed.weight", "fc.weight"], ["fc.bias"]]}.)"});
}

} // namespace shardscope::lightning
