#include "engine/formats/trainers/training_arguments.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// trainer_state.json has a batch size too, but the Trainer keeps that of the first run there through every resume.
std::optional<Index> globalBatchOf(const Layout& source) {
    const py::Value arguments = loadTrainerFile(source, trainingArgumentsFile);
    Index samples = 1;
    for (const py::Value& factor : {arguments["per_device_train_batch_size"], arguments["gradient_accumulation_steps"],
                                    arguments["distributed_state"]["num_processes"]}) {
        const Index value = stepOf(factor).value_or(0);
        if (value < 1 || value > maxRanks)
            return std::nullopt;
        samples *= value;
    }
    // These divide or multiply the batch in ways of their own.
    if (source.topology.tp > 1 || stepOf(arguments["_n_gpu"]) > 1 || !arguments["parallelism_config"].isNone() ||
        arguments["auto_find_batch_size"].truth() || arguments["accelerator_config"]["split_batches"].truth())
        return std::nullopt;
    return samples;
}

/// The Trainer finds its place in the data by counting batches from its step.
void requireSameBatch(TargetBuilder& builder, int before, int after) {
    constexpr std::string_view product = "per_device_train_batch_size x gradient_accumulation_steps";
    const std::optional<Index> batch = globalBatchOf(builder.source);
    if (!batch)
        builder.require(fmt::format("the saved global batch, to go on at the same place in the data: {} = {}/{} of "
                                    "what it was on {}",
                                    product, before, after, counted(before, "rank")));
    else if (*batch % after == 0)
        builder.require(fmt::format("the saved global batch of {}, to go on at the same place in the data: {} = {}",
                                    *batch, product, *batch / after));
    else
        builder.warn(fmt::format("{} cannot share the saved global batch of {}; with another, the Trainer goes on at "
                                 "another place in the data",
                                 counted(after, "rank"), *batch));
}

/// By default, Accelerate steps a scheduler once for each rank.
void warnOfSchedulerPace(TargetBuilder& builder, int before, int after) {
    const TrainingState& state = builder.source.state;
    const std::optional<Index> count = stepOf(state.scheduler["last_epoch"]);
    if (count && state.step > 0 && *count % before == 0 && *count / before == state.step)
        builder.warn(fmt::format("the scheduler has counted {} in {}, and by default Accelerate advances it by {} a "
                                 "step on {}. Give it the same length as before, even if the script multiplies that "
                                 "by num_processes",
                                 *count, counted(*state.step, "step"), after, counted(after, "rank")));
}

} // namespace

py::Value loadTrainerFile(const Location& file) try {
    return readTorchFile(ByteSource(*file.open())).root;
} catch (const Error&) {
    return {};
}

py::Value loadTrainerFile(const Layout& source, std::string_view name) {
    if (!source.trainer)
        return {};
    // An edit may have put another file in its place.
    const auto companion = std::ranges::find(source.companions, name, &Companion::name);
    return loadTrainerFile(companion == source.companions.end() ? source.trainer->location / name
                                                                : companion->location);
}

std::optional<DType> mixedPrecisionOf(const Layout& source) {
    const py::Value arguments = loadTrainerFile(source, trainingArgumentsFile);
    if (arguments["fp16"].truth() || loadTrainerFile(source, scalerFile).find("scale"))
        return DType::F16;
    return arguments["bf16"].truth() ? std::optional(DType::BF16) : std::nullopt;
}

void requireTrainerSettings(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const Layout& output = builder.target.layout;
    const bool isTrainer = source.trainer->kind == TrainerKind::Trainer;
    if (const int before = source.topology.dp, after = output.topology.dp; before != after)
        isTrainer ? requireSameBatch(builder, before, after) : warnOfSchedulerPace(builder, before, after);
    if (source.state.groups.empty())
        return;
    if (isTrainer && isOfDeepSpeed(output.format) && !isOfDeepSpeed(source.format) &&
        source.state.scheduler.find("last_epoch"))
        builder.require(source.state.groups.size() > 1
                            ? "a DeepSpeed config without `optimizer` and `scheduler`, so that the Trainer makes both"
                            : "a DeepSpeed config without `scheduler`, so that the Trainer makes it");
    if (output.format == "dcp")
        builder.require("FSDP2; under FSDP1, Accelerate 1.16 restores moments only from --format fsdp-full");
}

} // namespace shardscope
