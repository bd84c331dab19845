#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/names.h"
#include "engine/formats/universal/universal.h"
#include "engine/models/tensor_slices.h"
#include "engine/support/text.h"

namespace shardscope::universal {
namespace {

/// One file in a parameter's folder.
struct StateFile {
    std::string parameter;
    /// The key is the file's name without ".pt".
    std::string key;
    FileId file = 0;
    py::Value root;
};

/// Lists the files that any parameter has, which all of them should have.
std::set<std::string> stateKeysOf(const Listing& zero) {
    std::set<std::string> keys{"fp32"};
    for (const std::string& folder : zero.folders)
        for (const auto& [name, path] : Listing::of(zero.folder / folder).files)
            if (name.ends_with(".pt") && !name.starts_with('.'))
                keys.insert(fs::path(name).stem());
    return keys;
}

std::vector<StateFile> loadStateFiles(LayoutBuilder& builder) {
    const Listing zero = Listing::of(builder.listing.folder / "zero");
    const std::set<std::string> keys = stateKeysOf(zero);
    std::vector<std::string> parameters;
    for (const Tensor& tensor : builder.tensors.all())
        if (tensor.kind == TensorKind::Trainable)
            parameters.push_back(tensor.name);
    for (const std::string& folder : zero.folders)
        if (const Tensor* known = builder.tensors.find(folder); !known || known->kind != TensorKind::Trainable)
            parameters.push_back(folder);
    if (keys.size() > 64)
        refuse("its parameter folders hold {} kinds of file", keys.size());
    std::vector<StateFile> states;
    std::vector<FileId> files;
    for (const std::string& parameter : parameters) {
        if (!isPlainName(parameter))
            refuse("the parameter name {} would lead out of its folder", parameter);
        for (const std::string& key : keys) {
            files.push_back(builder.expect(fmt::format("zero/{}/{}.pt", parameter, key)));
            states.push_back({parameter, key, files.back()});
        }
    }
    builder.loadTorch(files, [&](std::size_t index, const py::Value& root) {
        if (states[index].key != "step")
            (root.isMapping() ? root.at("param") : root).tensor();
        states[index].root = root;
    });
    return states;
}

Split splitOf(const py::Value& root) {
    Split split{.kind = root.find("cat_dim") ? SplitKind::Axis : SplitKind::Replicated,
                .vocabulary = root["vocab_tensor"].truth()};
    split.axis = static_cast<int>(std::clamp<Index>(stepOf(root["cat_dim"]).value_or(0), 0, 63));
    split.parts.assign(std::clamp<Index>(stepOf(root["param_n_sub_params"]).value_or(1), 1, 1 << 16), 1);
    if (const py::Value& description = root["sub_param_shape"]; !description.isNone()) {
        const py::List& shape = description.at("shape").elements();
        const Index axis = description.at("partition_dim").integer();
        if (shape.size() != root["param"].tensor().shape.size() || axis < 0 || axis >= std::ssize(shape))
            return {};
        split = {SplitKind::Axis, static_cast<int>(axis), shape[axis].isSequence() ? shape[axis].shape() : Shape()};
    }
    return split;
}

/// The files hold full tensors, so they decide the shape where the model files had no rule to go by.
void adoptShape(LayoutBuilder& builder, Tensor& tensor, const py::Value& root) {
    const Shape& shape = root["param"].tensor().shape;
    const bool isUnjoined = tensor.split && tensor.split->kind == SplitKind::Unknown;
    const bool isTrimmed =
        root["vocab_tensor"].truth() && !shape.empty() && !tensor.shape.empty() && shape.front() < tensor.shape.front();
    // DeepSpeed's converter joins on axis 0 whatever was not declared, copies included.
    const bool mayBeJoinedCopies =
        isUnjoined && shape != tensor.split->shapes.front() &&
        static_cast<const deepspeed::Details&>(*builder.layout.details).possibleCopies.contains(tensor.name);
    if ((!isUnjoined && !isTrimmed) || mayBeJoinedCopies)
        return;
    tensor.precision = tensor.weightType();
    tensor.contents.clear();
    tensor.shape = shape;
    const Split split = splitOf(root);
    tensor.split = split.kind == SplitKind::Unknown ? nullptr : std::make_shared<const Split>(split);
    for (Finding& finding : builder.layout.findings)
        if (finding.code == finding::missingRule)
            std::erase(finding.tensors, tensor.name);
}

/// Reads a file that has the ranks' tensors end to end, where they are copies or no rule says what they are.
bool attachJoinedRanks(LayoutBuilder& builder, Tensor& tensor, const std::string& role, FileId file,
                       const py::TensorView& view) {
    const Split* split = tensor.split.get();
    if (!split || split->kind == SplitKind::Axis || split->shapes.empty() || split->shapes.front().empty() ||
        split->vocabulary || !view.contiguous())
        return false;
    Shape joined = split->shapes.front();
    joined.front() = checkedMultiply(joined.front(), std::ssize(split->shapes));
    const Index count = elementsOf(tensor.shape);
    if (view.shape != joined || count == 0 || elementsOf(joined) % count != 0)
        return false;
    Address address = builder.addressOf(file, view);
    for (Index copy = 0; copy < elementsOf(joined) / count; ++copy, address.element += count)
        addFull(tensor, role, view.dtype, Placement::single(count, address));
    combineCopies(split->kind, tensor.content(role, view.dtype));
    return true;
}

void attach(LayoutBuilder& builder, Tensor& tensor, const StateFile& state) {
    const std::string role = state.key == "fp32" ? std::string(role::master) : state.key;
    if (builder.isIntact(state.file)) {
        const py::TensorView& view = (state.root.isMapping() ? state.root["param"] : state.root).tensor();
        const bool isFlat = view.shape == Shape{elementsOf(tensor.shape)} && view.contiguous();
        if (view.shape == tensor.shape || isFlat)
            return addFull(tensor, role, view.dtype, builder.placementOf(state.file, view));
        if (attachJoinedRanks(builder, tensor, role, state.file, view))
            return;
        // Before 0.12.3 a vocabulary kept its padding.
        Slice padded = *fullSlice(tensor.shape);
        padded.shape = view.shape;
        if (tensor.split && tensor.split->vocabulary && view.shape.size() == tensor.shape.size() &&
            view.shape.front() > tensor.shape.front() &&
            std::equal(view.shape.begin() + 1, view.shape.end(), tensor.shape.begin() + 1))
            return tensor.content(role, view.dtype)
                .replicas.push_back({{std::make_shared<const Slice>(padded), builder.placementOf(state.file, view)}});
        builder.reject(state.file, FileStatus::Damaged, "damaged_shard",
                       fmt::format("has the shape {}, and the model file says {}", formatShape(view.shape),
                                   formatShape(tensor.shape)));
    }
    addFull(tensor, role, DType::F32, Placement::single(elementsOf(tensor.shape), {state.file}));
}

void readSteps(LayoutBuilder& builder, const std::vector<StateFile>& states, const py::Value& optimizer) {
    const py::Value& saved = optimizer["optimizer_state_dict"]["state"];
    const py::Value shared = saved.isMapping() && saved.truth() ? saved.items().front().second["step"] : py::Value();
    std::unordered_map<std::string, const StateFile*> own;
    for (const StateFile& state : states)
        if (state.key == "step" && builder.isIntact(state.file))
            own.emplace(state.parameter, &state);
    for (ParameterGroup& group : builder.layout.state.groups) {
        std::vector<std::optional<Index>> steps;
        for (const std::size_t member : group.members) {
            Tensor& tensor = builder.tensors.all()[member];
            const py::Value& step = own.contains(tensor.name) ? own.at(tensor.name)->root : shared;
            tensor.scalars = step.isNone() ? py::Value() : py::makeDict({{"step", step}});
            steps.push_back(stepOf(step));
        }
        group.step = steps.empty() || !mostCommon(steps) ? group.step : mostCommon(steps);
        for (std::size_t i = 0; i < steps.size(); ++i)
            if (const auto file = own.find(builder.tensors.all()[group.members[i]].name);
                file != own.end() && steps[i] != group.step)
                builder.reject(file->second->file, FileStatus::Stray, "mixed_step",
                               fmt::format("is from step {}, and the rest of its group from step {}",
                                           steps[i].value_or(0), group.step.value_or(0)));
    }
}

} // namespace

bool recognises(const Listing& listing) {
    if (!listing.folders.contains("zero"))
        return false;
    const deepspeed::Inventory inventory(listing);
    return inventory.shards.empty() && inventory.bf16Shards.empty() &&
           (deepspeed::recognises(listing) || (listing.chosen.empty() && (listing.folder / optimizerFile).exists()));
}

Location enclosing(const Location& path) {
    for (const Location& zero : {path, path.parent(), path.parent().parent()})
        if (zero.name() == "zero" && (zero.parent() / optimizerFile).exists())
            return zero.parent();
    return path;
}

void read(LayoutBuilder& builder) {
    const FileId file = builder.expect(std::string(optimizerFile));
    const py::Value saved = builder.loadTorch(file);
    const py::Value optimizer = saved.isMapping() ? saved : py::makeDict();
    // From ZeRO-3, DeepSpeed's converter leaves rank 0's partitions in this file.
    builder.markDuplicates(file, optimizer["fp32_flat_groups"]);
    builder.markDuplicates(file, optimizer["optimizer_state_dict"]["state"]);
    deepspeed::readWithoutShards(builder, optimizer);
    const std::vector<StateFile> states = loadStateFiles(builder);
    for (const StateFile& state : states) {
        if (state.key != "fp32" || !builder.isIntact(state.file))
            continue;
        if (!builder.tensors.find(state.parameter))
            builder.tensors.obtain(state.parameter,
                                   (state.root.isMapping() ? state.root["param"] : state.root).tensor().shape);
        else if (state.root.isMapping())
            adoptShape(builder, *builder.tensors.find(state.parameter), state.root);
    }
    std::erase_if(builder.layout.findings,
                  [](const Finding& each) { return each.code == finding::missingRule && each.tensors.empty(); });
    const py::Value& config = builder.layout.state.other["ds_config"];
    const bool isBf16 = config["bf16"]["enabled"].truth() || config["bfloat16"]["enabled"].truth();
    for (const StateFile& state : states) {
        Tensor* tensor = builder.tensors.find(state.parameter);
        if (!tensor || state.key == "step")
            continue;
        tensor->kind = TensorKind::Trainable;
        if (!tensor->precision && !tensor->find(role::weight) && (isBf16 || config["fp16"]["enabled"].truth()))
            tensor->precision = isBf16 ? DType::BF16 : DType::F16;
        attach(builder, *tensor, state);
    }
    readSteps(builder, states, optimizer);
    if (TrainingState& state = builder.layout.state; state.other[ownMetadataKey].isString()) {
        state.groupEvidence = parseOwnMetadata(state.other[ownMetadataKey].string()).groupEvidence;
        state.other = state.other.without({ownMetadataKey});
    }

    const auto& details = static_cast<const deepspeed::Details&>(*builder.layout.details);
    if (details.autoEp)
        deepspeed::joinAutoEp(builder, *details.autoEp);
    if (details.roundRobin && !optimizer.find("optimizer_state_dict"))
        builder.report(
            {.severity = Severity::Warning,
             .code = "converted_round_robin",
             .message = "this was converted from a run with round_robin_gradients, whose order DeepSpeed's converter "
                        "gets wrong",
             .advice = "Convert the original checkpoint with Shardscope, and compare the two with `shardscope diff`."});
    if (details.pipeline && std::ssize(deepspeed::Inventory(builder.listing).names) ==
                                Index{builder.layout.topology.tp} * builder.layout.topology.pp)
        builder.report(
            {.severity = Severity::Note,
             .code = "no_layer_files",
             .message =
                 "a pipeline's frozen parameters and buffers, if it has any, are not in a universal checkpoint"});
    builder.layout.flavour = "from " + builder.layout.flavour;
}

} // namespace shardscope::universal
