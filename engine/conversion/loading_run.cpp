#include "engine/conversion/loading_run.h"

#include "engine/conversion/like.h"
#include "engine/edits/precision.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/models/model_form.h"
#include "engine/models/model_order.h"
#include "engine/storage/memory_store.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

DType precisionNamed(const std::string& name) {
    const std::optional<DType> type = dtypeNamed(lowerCase(name));
    if (type != DType::F32 && type != DType::BF16 && type != DType::F16)
        refuse("--precision takes fp32, bf16 or fp16, not '{}'", name);
    return *type;
}

/// Other trainers run the model of transformers. The Trainer takes its step from a file of its own.
void leaveMegatron(Layout& layout, const std::optional<Layout>& example) {
    std::optional<Layout> mapped =
        megatron::isFormat(layout.format) ? megatron::inTransformersForm(layout) : std::nullopt;
    if (!mapped)
        return;
    layout = std::move(*mapped);
    megatron::handOverOptimizer(layout);
    if (!example || !example->trainer || example->trainer->kind != TrainerKind::Trainer)
        return;
    Json progress = Json::Object{{"global_step", layout.state.step.value_or(0)}};
    for (const char* key :
         {"train_batch_size", "max_steps", "logging_steps", "eval_steps", "save_steps", "stateful_callbacks"})
        if (const Json* value = example->trainer->progress.find(key))
            progress.set(key, *value);
    layout.trainer = {TrainerKind::Trainer, layout.folder, progress};
    layout.companions.push_back(
        {std::string(trainerStateFile), fileInMemory(trainerStateFile, toText(progress, true) + '\n')});
}

} // namespace

FittedSource fitToLoadingRun(std::shared_ptr<const Layout> source, ReshapeRequest request) {
    request.format = lowerCase(request.format);
    const bool changesFormat = !request.format.empty() && request.format != source->format;
    const bool startsZero = source->state.groups.empty() && (request.zeroStage > 0 || request.format == "universal");
    const bool hasMegatron = megatron::isFormat(source->format) || megatron::isFormat(request.format);
    if (request.like.empty() && request.precision.empty() && !hasMegatron &&
        !(source->model && (changesFormat || startsZero)))
        return {std::move(source), std::move(request)};
    Layout layout = *source;
    const std::optional<Layout> example =
        request.like.empty() ? std::nullopt : std::optional(openExample(request.like, layout));
    const std::string format = !request.format.empty() ? request.format : example ? example->format : layout.format;
    if (!megatron::isFormat(format) && !request.keepNames && !(example && megatron::hasOwnNames(*example)))
        leaveMegatron(layout, example);
    std::vector<std::string> warnings;
    if (megatron::isFormat(format)) {
        request.format = format;
        megatron::fitToMegatron(layout, example ? &*example : nullptr, request);
    } else if (example) {
        warnings = followExample(*example, layout, request);
    } else if (changesFormat || startsZero) {
        if (isSavedModel(layout))
            layout = inMemoryForm(std::move(layout));
        startsZero ? groupAllParameters(layout) : orderAsModel(layout);
    }
    if (!request.precision.empty())
        setTrainingPrecision(layout, precisionNamed(request.precision));
    return {std::make_shared<const Layout>(std::move(layout)), std::move(request), std::move(warnings)};
}

} // namespace shardscope
