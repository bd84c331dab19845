// Each of Lightning's strategies looks for the same state in other places.

#include "engine/formats/common/target_builder.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/lightning/saved.h"
#include "engine/formats/trainers/trainer_folder.h"

#include <array>

namespace shardscope::lightning {
namespace {

std::vector<std::size_t> optimizersOf(const Layout& source) {
    const auto* file = dynamic_cast<const FileDetails*>(source.details.get());
    const auto* shards = dynamic_cast<const dcp::Details*>(source.details.get());
    return dcp::optimizersOfGroups(source, file     ? file->optimizerOfGroup
                                           : shards ? shards->optimizerOfGroup
                                                    : std::vector<std::size_t>());
}

/// The scaler of fp16 training is saved under the name of the strategy's precision plugin.
constexpr std::array<std::string_view, 2> scalerKeys{"MixedPrecision", "FSDPPrecision"};

py::Value scalerOf(const TrainingState& state) {
    for (const std::string_view key : scalerKeys)
        if (state.other[key]["scale"].isNumber())
            return state.other[key];
    return {};
}

/// DeepSpeed keeps the scale itself, and holds the weights in the type that it computes in.
void giveScalerToDeepSpeed(Layout& layout, const ReshapeRequest& request) {
    const py::Value scaler = scalerOf(layout.state);
    if (scaler.isNone())
        return;
    layout.state.other = layout.state.other.without({scalerKeys.begin(), scalerKeys.end()});
    if (!request.like.empty() || !(request.precision.empty() || request.precision == "fp16"))
        return;
    layout.state.lossScale = scaler["scale"].number();
    for (Tensor& tensor : layout.tensors)
        if (tensor.kind == TensorKind::Trainable && tensor.weightType() == DType::F32)
            tensor.precision = DType::F16;
}

void giveScalerToPlugins(TrainingState& state) {
    py::Value scaler = scalerOf(state);
    // The other values are the defaults of PyTorch's GradScaler.
    if (const double scale = std::exchange(state.lossScale, {}).value_or(1); scaler.isNone() && scale != 1)
        scaler = py::makeDict({{"scale", scale},
                               {"growth_factor", 2.0},
                               {"backoff_factor", 0.5},
                               {"growth_interval", 2000},
                               {"_growth_tracker", 0}});
    for (const std::string_view key : scalerKeys)
        if (!scaler.isNone() && !state.other.find(key))
            state.other = state.other.with(key, scaler);
}

void arrangeForDeepSpeed(Layout& layout) {
    if (const std::vector<std::size_t> optimizers = optimizersOf(layout); !optimizers.empty() && optimizers.back() > 0)
        refuse("the source has {} optimizers, and DeepSpeed takes one", optimizers.back() + 1);
    layout.tag = tag;
    // These are the defaults of DeepSpeedStrategy, which differ from DeepSpeed's own.
    if (!layout.topology.zeroStage && !layout.state.groups.empty())
        layout.topology.zeroStage = 2;
    constexpr Index subGroupSize = 1'000'000'000'000;
    if (!layout.state.other.find("ds_config"))
        layout.state.other = layout.state.other.with(
            "ds_config", py::makeDict({{"zero_optimization", py::makeDict({{"sub_group_size", subGroupSize}})}}));
}

void arrangeForShards(Layout& layout) {
    const auto* saved = dynamic_cast<const dcp::Details*>(layout.details.get());
    const auto details = std::make_shared<dcp::Details>(saved ? *saved : dcp::Details());
    if (!saved) {
        details->optimizerOfGroup = optimizersOf(layout);
        details->optimizers.clear();
        for (std::size_t index = 0; index <= (layout.state.groups.empty() ? 0 : details->optimizerOfGroup.back());
             ++index)
            details->optimizers.push_back({{fmt::format("optimizer_{}", index)}});
    }
    // FSDPStrategy looks for the model under the one key, and ModelParallelStrategy under the other.
    details->modelTwin = dcp::Path{dcp::keyOf(details->model) == "model" ? "state_dict" : "model"};
    details->sideKeys.emplace();
    for (const auto& [key, value] : layout.state.other.items())
        details->sideKeys->insert(dcp::keyOf({key}));
    layout.details = details;
}

void arrangeForFile(Layout& layout) {
    if (!dynamic_cast<const FileDetails*>(layout.details.get())) {
        const auto details = std::make_shared<FileDetails>();
        details->optimizerOfGroup = optimizersOf(layout);
        layout.details = details;
    }
}

} // namespace

std::optional<Layout> arrangedFor(std::string_view format, const Layout& source, const ReshapeRequest& request) {
    const bool toDeepSpeed = isOfDeepSpeed(format);
    if (!isOfTrainer(source) || !(toDeepSpeed || format == "dcp" || format == fileFormat))
        return std::nullopt;
    Layout layout = source;
    TrainingState& state = layout.state;
    if (!state.scheduler.isNone() && !state.other.find(schedulersKey))
        state.other = state.other.with(schedulersKey, py::makeList({std::exchange(state.scheduler, {})}));
    // The other strategies load with weights_only, which refuses some of what DeepSpeed keeps for itself.
    if (isOfDeepSpeed(source.format) && !toDeepSpeed)
        state.other = state.other.without({"ds_config", "data_sampler", "random_ltd", "sparse_tensor_module_names",
                                           "skipped_steps", "global_samples", "universal_checkpoint_info"});
    toDeepSpeed ? giveScalerToDeepSpeed(layout, request) : giveScalerToPlugins(state);
    toDeepSpeed ? arrangeForDeepSpeed(layout) : format == "dcp" ? arrangeForShards(layout) : arrangeForFile(layout);
    return layout;
}

void stateRequirements(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const std::string& format = builder.target.layout.format;
    const auto* shards = dynamic_cast<const dcp::Details*>(source.details.get());
    if (!isOfTrainer(source)) {
        if (format == "dcp" && shards && shards->sideKeys)
            builder.require("Fabric.load with the same keys, at any world size");
        return;
    }
    for (Finding& obstacle : builder.target.obstacles)
        if (obstacle.code == "unproven_order" && source.format == "torch")
            obstacle.message = "DeepSpeed loads parameters by position, and this file does not prove their order: "
                               "Lightning numbers the optimizer's state, and FSDP also sorts it";
    if (format == "dcp")
        builder.require("Lightning's ckpt_path, with FSDPStrategy or ModelParallelStrategy at any world size");
    else if (format == "deepspeed")
        builder.require("Lightning's ckpt_path, with DeepSpeedStrategy");
    else if (format == "universal")
        builder.warn("Lightning does not load a universal checkpoint, as it looks for a folder named checkpoint");
}

} // namespace shardscope::lightning
