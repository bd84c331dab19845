#include "engine/conversion/edited_output.h"

#include "engine/conversion/edits/apply.h"
#include "engine/conversion/planning.h"
#include "engine/edits/precision.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/companions.h"
#include "engine/formats/merge_source.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/trainers/trainer_folder.h"

namespace shardscope {
namespace {

/// Zero moments that go on at their group's late step would give updates several times too large.
void requireOneStepInEachGroup(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const auto isRestarted = [&](const Tensor& tensor) {
        return tensor.group && source.state.groups[*tensor.group].step > 0 && tensor.find(role::expAvgSq) &&
               stepOf(tensor.scalars["step"]) == 0;
    };
    if (const auto found = std::ranges::find_if(source.tensors, isRestarted); found != source.tensors.end())
        builder.target.obstacles.push_back(
            {.code = "restarted_parameter",
             .message = fmt::format("the optimizer of {} starts anew at step 0, and this format has one step for its "
                                    "entire group",
                                    found->name),
             .advice = "Give --reset-optimizer for it again here, which suits its moments to the group's step."});
}

/// Leaves only the weights, under the name that `save_pretrained` gives a model of one shard.
void keepOnlyWeights(Target& target) {
    std::vector<File>& files = target.layout.files;
    while (!files.back().name.ends_with(".safetensors") &&
           !(files.back().name.ends_with(".index.json") && files.size() > 2))
        files.pop_back();
    target.images.resize(files.size());
    if (files.size() == 1 && files.front().name.starts_with("model-"))
        files.front().name = "model.safetensors";
}

} // namespace

void requireFitAfterEdits(TargetBuilder& builder, const Format& format, bool keepsOptimizer) {
    const Layout& source = builder.source;
    if (keepsOptimizer && keepsStepOfEachParameter(source.format) && !keepsStepOfEachParameter(format.name))
        requireOneStepInEachGroup(builder);
    if (!source.edits)
        return;
    const PendingEdits& edits = *source.edits;
    if (!edits.hyperparameters.empty() && (format.isConsolidated() || format.name == "ort"))
        refuse("--set {}: neither the source nor the output has a place for it", edits.hyperparameters.front());
    if (edits.changesStructure && format.name == ranks::llamaFormat)
        refuse("the edits change names or shapes, and params.json would no longer describe the model; `merge` takes "
               "the same edits");
    if (edits.changesStructure && source.topology.tp > 1 && builder.target.layout.topology.tp > 1)
        refuse("the edits change names or shapes, and the checkpoint's rules for tensor parallelism describe the old "
               "ones. Give the edits to `reshape --tp 1`, and cut the result with --rules");
    for (Finding& obstacle : builder.target.obstacles) {
        if (obstacle.code != "unproven_order" || !edits.opensOrder)
            continue;
        obstacle.message =
            "the optimizer loads parameters by position, and nothing shows where the model lists the new ones";
        obstacle.advice = R"(Give the edits to `reshape` with --like and a checkpoint of the new model. Or end them )"
                          R"(with {"edit": "order", "tensors": ["*"]}, if `inspect --edits` lists the tensors in the )"
                          "model's order.";
    }
    for (const std::string& requirement : keepsOptimizer ? edits.requirements : std::vector<std::string>())
        builder.require(requirement);
}

std::string withdrawStaleModelCopy(std::shared_ptr<const Layout>& source) {
    const auto isCopy = [&](const Companion& companion) { return isModelCopy(*source, companion); };
    const auto found = std::ranges::find_if(source->companions, isCopy);
    if (!source->edits || !source->edits->changesModel || found == source->companions.end())
        return {};
    std::string name = found->name;
    Layout layout = *source;
    std::erase_if(layout.companions, isCopy);
    source = std::make_shared<const Layout>(std::move(layout));
    return name;
}

std::shared_ptr<const Plan> planModelCopy(const std::shared_ptr<const Layout>& source, const std::string& staleCopy,
                                          const ReshapeRequest& request, Target& shards) try {
    if (!isOfHuggingFace(*source))
        refuse("`merge` writes a new one");
    const MergeSource fitted =
        fitForMerge(source,
                    {.source = request.source,
                     .destination = "model",
                     .dtype = isQuantized(*source) ? "" : std::string(nameOf(trainingPrecisionOf(*source))),
                     .trainableOnly = staleCopy.starts_with("adapter_model.")},
                    true);
    Target copy = proposeMerge(*fitted.layout, fitted.request);
    keepOnlyWeights(copy);
    const auto isWritten = [&](const File& file) {
        return std::ranges::count(shards.layout.files, file.name, &File::name) > 0 ||
               std::ranges::count(shards.layout.files, "model.safetensors", &File::name) > 0;
    };
    if (std::ranges::all_of(copy.layout.files, isWritten))
        return nullptr;
    if (std::ranges::any_of(copy.layout.files, isWritten))
        refuse("`merge` writes a new one");
    return std::make_shared<const Plan>(fitted.layout, std::move(copy));
} catch (const Error& error) {
    shards.warnings.push_back(
        fmt::format("{} has the weights from before the edits, and is left out: {}", staleCopy, error.what()));
    return nullptr;
}

} // namespace shardscope
