// One folder serves ZeRO stages 1, 2 and 3, with tensors in the dict form and the keys and file names of both loaders.

#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/deepspeed/muon.h"
#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/formats/universal/universal.h"
#include "engine/support/text.h"

#include <numeric>

namespace shardscope::universal {
namespace {

using deepspeed::TargetRun;

/// Tells the loader how to cut the tensor for its own tensor-parallel size.
py::Items slicingOf(const TargetRun& run, const Tensor& tensor) {
    const Split* split = run.splitOf(tensor);
    if (split && split->kind == SplitKind::Sum) {
        if (run.topology.tp > 1)
            refuse("{} is a sum over the tensor-parallel ranks, and DeepSpeed would give all of it to each; give "
                   "--tp 1, or --format deepspeed",
                   tensor.name);
        run.builder.warn(
            "some biases are sums over tensor-parallel ranks, so this folder is right only at tensor-parallel size 1");
    }
    if (!split || split->kind != SplitKind::Axis)
        return {};
    py::Items items{{"cat_dim", split->axis}};
    if (split->vocabulary)
        items.emplace_back("vocab_tensor", true);
    if (split->parts.size() < 2)
        return items;
    if (std::ranges::count(split->parts, split->parts.front()) == std::ssize(split->parts)) {
        items.emplace_back("param_n_sub_params", split->parts.size());
        return items;
    }
    const Index total = std::accumulate(split->parts.begin(), split->parts.end(), Index{0});
    py::List sizes;
    for (const Index part : split->parts)
        sizes.emplace_back(checkedMultiply(tensor.shape[split->axis], part) / total);
    py::List shape(tensor.shape.begin(), tensor.shape.end());
    shape[split->axis] = py::makeTuple(std::move(sizes));
    items.emplace_back("sub_param_shape", py::makeInstance("deepspeed.checkpoint.universal_checkpoint", "SubparamShape",
                                                           py::makeDict({{"patterns", py::makeList({})},
                                                                         {"shape", py::makeTuple(std::move(shape))},
                                                                         {"partition_dim", split->axis}})));
    return items;
}

/// The parameter is an entire tensor, or under AutoEP one matrix of all experts.
void writeParameter(const TargetRun& run, const deepspeed::Local& parameter, const std::set<std::string>& moments,
                    const py::Value& step) {
    TargetBuilder& builder = run.builder;
    const Tensor& tensor = *parameter.tensor;
    if (!isPlainName(parameter.name) || parameter.name == fs::path(optimizerFile).filename())
        refuse("a universal checkpoint has a folder for each parameter, and '{}' cannot be the name of one",
               parameter.name);
    const auto addFile = [&](const std::string& key) {
        if (!isPlainName(key + ".pt"))
            refuse("the optimizer state '{}' cannot be the name of a file", key);
        return run.addFile(fmt::format("zero/{}/{}.pt", parameter.name, key), {});
    };
    const auto writeState = [&](const std::string& key, std::string_view role) {
        const FileId file = addFile(key);
        const Content* values = role == role::master ? tensor.bestWeights() : tensor.find(role);
        const DType dtype = values && values->dtype == DType::F64 ? DType::F64 : DType::F32;
        if (!values && role != role::master)
            builder.warn("parameters that have no optimizer state yet get zero moments");
        py::Items items =
            run.holdsStackedExperts(tensor)
                ? py::Items{{"cat_dim", 0}, {"is_expert_param", true}, {"ep_num_experts", tensor.shape[0]}}
                : slicingOf(run, tensor);
        const TargetBuilder::Slot slot = builder.addSlot(file, dtype, parameter.count());
        if (values || role == role::master)
            builder.addPart(tensor, role, dtype, 0,
                            {parameter.slice, Placement::single(parameter.count(), slot.address)});
        items.emplace_back("param", slot.view(parameter.shape));
        builder.appendArchive(file, py::makeDict(std::move(items)));
    };
    writeState("fp32", role::master);
    for (const std::string& moment : moments)
        writeState(moment, moment);
    if (!step.isNone())
        builder.appendArchive(addFile("step"), step);
}

/// Returns the step of the first group.
py::Value writeParameters(const TargetRun& run) {
    std::set<std::string> moments;
    std::vector<std::string> ignored;
    for (const Tensor& tensor : run.source.tensors) {
        for (const Content& content : tensor.contents)
            if (role::isMoment(content.role) && run.kindOf(tensor) == TensorKind::Trainable)
                moments.insert(content.role);
        if (run.kindOf(tensor) == TensorKind::Frozen || run.kindOf(tensor) == TensorKind::Buffer)
            ignored.push_back(tensor.name);
    }
    for (const ParameterGroup& group : run.groups)
        for (const std::string& moment : moments)
            if (deepspeed::isMuonMomentum(group.hyperparameters, moment))
                refuse("DeepSpeed cuts a universal checkpoint's state like the masters, and Muon needs the momentum of "
                       "full matrices; give --format deepspeed with the run's --dp and --zero-stage");
    if (!ignored.empty())
        run.builder.warn(fmt::format("DeepSpeed restores no frozen parameters or buffers from a universal checkpoint; "
                                     "they are in the model files: {}",
                                     joinFirst(ignored)));
    if (moments != std::set<std::string>{std::string(role::expAvg), std::string(role::expAvgSq)})
        run.builder.warn("ZeRO-3 loads a universal checkpoint only with Adam's two moments, and no others");
    py::Value first;
    for (const ParameterGroup& group : run.groups) {
        std::vector<deepspeed::Local> members;
        for (const std::size_t member : group.members)
            members.push_back({&run.source.tensors[member]});
        const py::Value scalars = scalarStateOf(run, members);
        if (scalars.without({"step"}).truth())
            run.builder.warn(
                "of the optimizer's counters and coefficients, a universal checkpoint keeps only the step");
        first = first.isNone() ? scalars["step"] : first;
        for (const deepspeed::Local& member : members)
            for (const deepspeed::Local& parameter : run.parametersOf(*member.tensor))
                writeParameter(run, parameter, moments, scalars["step"]);
    }
    return first;
}

} // namespace

void write(TargetBuilder& builder) {
    const TargetRun run(builder, true);
    if (!run.expertLayers.empty() && builder.source.topology.ep > 1 && !builder.reshape.ep)
        builder.target.dropped.push_back(
            fmt::format("expert parallelism: DeepSpeed loads a universal checkpoint's experts rightly only at ep_size "
                        "1, and the source has {}. Give --ep 1 for such a run, or else --format deepspeed",
                        builder.source.topology.ep));
    py::Value groups;
    for (int pp = 0; pp < run.topology.pp; ++pp) {
        for (int tp = 0; tp < run.topology.tp; ++tp) {
            const Coordinates at{0, tp, pp};
            deepspeed::RankGroups own = run.groupsOf(at);
            // The loader would replace the name by which a group of experts finds its ranks.
            for (py::Value& group : own.hyperparameters)
                group = run.autoEp && group["moe"].truth() ? group.without({"name"}) : group;
            groups = groups.isNone() ? flatParameterGroups(own) : groups;
            writeModel(run, at, own);
            // ZeRO-3 opens this name instead, and takes only the counters and the user's keys from it.
            const FileId file = run.addFile(deepspeed::rankModelFileName(0, run.modelRank(at)), at);
            builder.appendArchive(file, run.modelRoot(at, {{"module", py::makeOrderedDict({})}, {"optimizer", {}}}));
        }
    }
    const py::Value step = writeParameters(run);
    const py::Value state = py::makeDict({{0, step.isNone() ? py::makeDict() : py::makeDict({{"step", step}})}});
    py::Items optimizer = run.wrapperItems();
    optimizer.insert(optimizer.end(),
                     {{"param_groups", groups},
                      {"optimizer_state_dict", py::makeDict({{"state", state}, {"param_groups", groups}})},
                      {"ds_version", deepspeed::writtenVersion}});
    builder.appendArchive(run.addFile(std::string(optimizerFile), {}), py::makeDict(std::move(optimizer)));
    if (run.groups.size() > 1)
        builder.warn("under ZeRO-3, DeepSpeed gives every optimizer group the hyperparameters of the first; --format "
                     "deepspeed --zero-stage 3 keeps them");
    builder.appendBytes(builder.addFile("latest_universal"), run.tag);
}

} // namespace shardscope::universal
