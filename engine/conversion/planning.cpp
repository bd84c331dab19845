#include "engine/conversion/planning.h"

#include "engine/conversion/edited_output.h"
#include "engine/conversion/ledger.h"
#include "engine/conversion/like.h"
#include "engine/conversion/loading_run.h"
#include "engine/edits/precision.h"
#include "engine/formats/adapter_state.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/companions.h"
#include "engine/formats/consolidated/consolidated.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/deepspeed/intact_weights.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/merge_source.h"
#include "engine/formats/open.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/registry.h"
#include "engine/formats/several_models.h"
#include "engine/formats/trainers/handover.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

const Format& shardedWriterOf(const std::string& name) {
    const auto found = std::ranges::find(formats(), name, &Format::name);
    if (found != formats().end() && !found->options.empty())
        return *found;
    std::vector<std::string> choices;
    for (const WritableFormat& format : writableFormats())
        choices.push_back(format.name);
    if (found != formats().end() && found->isConsolidated())
        refuse("`reshape` writes sharded formats, so give --format with one of: {}; `merge` writes {}",
               join(choices, ", "), found->title);
    refuse("the format '{}' cannot be written; give --format with one of: {}", name, join(choices, ", "));
}

const Format& consolidatedWriterOf(const std::string& destination) {
    const std::string extension = lowerCase(fs::path(destination).extension().string());
    for (const std::string_view foreign : {".gguf", ".onnx", ".h5", ".npz", ".ckpt", ".safetensor"})
        if (extension == foreign)
            refuse("`merge` writes x.safetensors, x.pt or a folder, and no {} file", foreign);
    const bool isTorch = extension == ".pt" || extension == ".pth" || extension == ".bin";
    return formatNamed(extension == ".safetensors" ? "safetensors" : isTorch ? "torch" : "huggingface");
}

void requirePositive(std::string_view flag, std::optional<Index> count) {
    if (count && *count < 1)
        refuse("{} must be at least 1, not {}", flag, *count);
}

void checkOptions(const ReshapeRequest& request, const Format& format) {
    const auto requireMeaning = [&](std::string key, bool isGiven) {
        if (!isGiven || std::ranges::count(format.options, key) > 0)
            return;
        std::ranges::replace(key, '_', '-');
        refuse("--{} has no meaning for {}; give --format deepspeed, or leave it out", key, format.title);
    };
    forEachDegree(request, [&](const ParallelAxis& axis, std::optional<int> degree) {
        requirePositive(axis.flag(), degree);
        if (degree > maxRanks)
            refuse("the limit is {} ranks", formatCount(maxRanks));
        requireMeaning(std::string(axis.key), degree > 1);
    });
    requirePositive("--sub-group-size", request.subGroupSize);
    requirePositive("--max-group-size", request.maxGroupSize);
    if (request.zeroStage && (*request.zeroStage < 0 || *request.zeroStage > 3))
        refuse("--zero-stage must be 0, 1, 2 or 3, not {}", *request.zeroStage);
    requireMeaning("zero_stage", request.zeroStage.has_value());
    requireMeaning("sub_group_size", request.subGroupSize.has_value());
    requireMeaning("max_group_size", request.maxGroupSize.has_value());
    requireMeaning("mics_shard_size", request.micsShardSize.has_value());
    requireMeaning("partition", !request.partition.empty());
    if (!request.transformerImpl.empty() && !megatron::isFormat(format.name))
        refuse("--transformer-impl has no meaning for {}", format.title);
}

Target propose(const Format& format, const Layout& source, const ReshapeRequest& reshape, const MergeRequest& merge) {
    TargetBuilder builder(source, reshape, merge);
    builder.target.layout.format = format.name;
    builder.target.layout.state.step = source.state.step;
    builder.target.layout.mapping = source.mapping;
    format.write(builder);
    requireQuantizedTypesKept(source, builder.target.layout);
    lightning::stateRequirements(builder);
    if (!format.isConsolidated() && !builder.target.singleFile)
        carryCompanions(builder);
    const bool keepsOptimizer = !format.isConsolidated() || merge.optimizer || reshape.format == sameFormat;
    requireFitAfterEdits(builder, format, keepsOptimizer);
    listWhatIsDropped(builder, keepsOptimizer);
    return std::move(builder.target);
}

/// Tells whether the damage is all in what only resuming needs.
bool sparesWeights(const Layout& source, const Finding& finding) {
    const auto file = std::ranges::find(source.files, finding.file, &File::name);
    return finding.code == finding::missingResumeState || (file != source.files.end() && file->onlyForResuming);
}

/// Names the damage, and the weights that outlive it if there are any.
void refuseDamaged(const Layout& source) {
    try {
        requireWhole(source);
    } catch (const MultilineError& error) {
        std::vector<std::string> lines = error.lines();
        if (deepspeed::intactWeightsOf(source))
            lines.emplace_back(
                "The model's weights are intact: `merge --allow-loss` writes them without the optimizer's files.");
        else if (std::ranges::all_of(source.findings, [](const Finding& finding) {
                     return finding.severity != Severity::Error || deepspeed::sparesTrainedParameters(finding);
                 }))
            lines.emplace_back("The trained parameters are intact: `merge --trainable-only` writes them.");
        else if (const std::optional<Location> model = deepspeed::gatheredModelOf(source))
            lines.push_back(fmt::format("{} lies beside the shards, and can be merged by itself.", model->string()));
        failInLines(std::move(lines));
    }
}

/// Plans another model of the source's folder. `first` takes over what the user must be told about it.
std::shared_ptr<const Plan> planOtherModel(ReshapeRequest request, const std::shared_ptr<const Layout>& model,
                                           Target& first) {
    request.format = first.layout.format;
    request.dp = first.layout.topology.dp;
    // ZeRO's stages are about an optimizer, which a frozen model does not have.
    if (model->state.groups.empty())
        request.zeroStage.reset();
    std::shared_ptr<const Plan> plan;
    try {
        plan = planConversion({.reshape = request}, model);
    } catch (const Error& error) {
        throw Error(error.kind(), aboutModel(*model, error.what()));
    }
    const Target& target = plan->target();
    for (const auto& [from, to] : {std::pair(&target.settings, &first.settings), {&target.warnings, &first.warnings}})
        for (const std::string& line : *from)
            if (std::ranges::count(*to, line) == 0)
                to->push_back(aboutModel(*model, line));
    for (const std::string& line : target.dropped)
        first.dropped.push_back(aboutModel(*model, line));
    for (Finding obstacle : target.obstacles) {
        obstacle.message = aboutModel(*model, obstacle.message);
        first.obstacles.push_back(std::move(obstacle));
    }
    std::set<std::string_view> taken;
    for (const File& file : first.layout.files)
        taken.insert(file.name);
    for (const File& file : target.layout.files)
        if (taken.contains(file.name))
            refuse("two of the models would write {}; convert them one by one", file.name);
    return plan;
}

std::shared_ptr<const Plan> planReshape(const std::shared_ptr<const Layout>& source, ReshapeRequest request) {
    FittedSource fitted = fitToLoadingRun(source, request);
    const std::string& format = fitted.request.format.empty() ? source->format : fitted.request.format;
    if (std::optional<Layout> renamed = withAdapterNamesFor(*fitted.layout, format))
        fitted.layout = std::make_shared<const Layout>(std::move(*renamed));
    const std::string staleCopy = withdrawStaleModelCopy(fitted.layout);
    Target target = proposeReshape(*fitted.layout, fitted.request);
    target.warnings.insert(target.warnings.end(), fitted.warnings.begin(), fitted.warnings.end());
    std::vector<std::shared_ptr<const Plan>> others;
    const bool hasOthers = holdsOtherModels(*source, target.layout.format) && !source->otherModels.empty();
    const std::vector<std::string> examples =
        hasOthers ? otherExamplesIn(request.like, source->otherModels.size()) : std::vector<std::string>();
    for (std::size_t index = 0; index < examples.size(); ++index) {
        request.like = examples[index];
        others.push_back(planOtherModel(request, source->otherModels[index], target));
    }
    if (std::shared_ptr<const Plan> copy =
            staleCopy.empty() ? nullptr : planModelCopy(source, staleCopy, request, target))
        others.push_back(std::move(copy));
    return std::make_shared<const Plan>(fitted.layout, std::move(target), std::move(others));
}

/// A model with its adapter folded in is nothing to resume from, so its own format is that of a model's folder.
std::shared_ptr<const Plan> planFoldedModel(const std::shared_ptr<const Layout>& source,
                                            const ReshapeRequest& request) {
    Target target = proposeMerge(*source, {.source = request.source,
                                           .destination = request.destination,
                                           .dtype = std::string(nameOf(trainingPrecisionOf(*source))),
                                           .write = request.write});
    for (const Finding& finding : source->findings)
        if (finding.code == finding::unreadState)
            target.dropped.push_back(finding.message);
    return std::make_shared<const Plan>(source, std::move(target));
}

std::shared_ptr<const Plan> planSameFormat(const std::shared_ptr<const Layout>& source, ReshapeRequest request) {
    if (source->edits && source->edits->foldsAdapter)
        return planFoldedModel(source, request);
    Format format = formatNamed(lightning::ownFormatOf(*source));
    if (!format.write)
        refuse("{} cannot be written, so `edit` cannot keep that format; `merge` and `reshape` take the same edits",
               format.title);
    if (!format.isConsolidated()) {
        request.format.clear();
        return planReshape(source, std::move(request));
    }
    format.write = consolidated::rewrite;
    const bool hasMoments = std::ranges::any_of(source->tensors, [](const Tensor& tensor) {
        return std::ranges::any_of(tensor.contents, role::isMoment, &Content::role);
    });
    return std::make_shared<const Plan>(source, propose(format, *source, request, {.optimizer = hasMoments}));
}

} // namespace

Target proposeReshape(const Layout& source, const ReshapeRequest& request) {
    const Format& format =
        shardedWriterOf(request.format.empty() ? lightning::ownFormatOf(source) : lowerCase(request.format));
    checkOptions(request, format);
    std::optional<Layout> fitted = handedOver(source, format.name, request);
    if (std::optional<Layout> arranged = lightning::arrangedFor(format.name, fitted ? *fitted : source, request))
        fitted = std::move(arranged);
    return propose(format, fitted ? *fitted : source, request, {});
}

Target proposeMerge(const Layout& source, const MergeRequest& request) {
    requirePositive("--max-shard-size", request.maxShardSize);
    return propose(consolidatedWriterOf(request.destination), source, {}, request);
}

std::shared_ptr<const Plan> planConversion(const Conversion& conversion, std::shared_ptr<const Layout> source) {
    const bool allowsDropping = conversion.write().allowLoss;
    if (conversion.merge && allowsDropping && !source->whole())
        if (std::shared_ptr<const Layout> weights = deepspeed::intactWeightsOf(*source))
            source = std::move(weights);
    if (conversion.merge && source->whole() && consolidatedWriterOf(conversion.destination()).name == "huggingface") {
        std::optional<Layout> mapped = megatron::inTransformersForm(*source);
        source = mapped ? std::make_shared<const Layout>(std::move(*mapped)) : ranks::asPretrained(std::move(source));
    }
    const auto isHarmless = [&](const Finding& finding) {
        if (finding.severity != Severity::Error ||
            (conversion.merge && !conversion.merge->optimizer && sparesWeights(*source, finding)))
            return true;
        if (conversion.merge && conversion.merge->trainableOnly && deepspeed::sparesTrainedParameters(finding))
            return true;
        return allowsDropping &&
               (finding.code == finding::missingOptimizer || finding.code == finding::unfinishedSave ||
                finding.code == finding::missingResumeState);
    };
    if (!std::ranges::all_of(source->findings, isHarmless))
        refuseDamaged(*source);
    if (conversion.reshape)
        return (conversion.reshape->format == sameFormat ? planSameFormat : planReshape)(source, *conversion.reshape);
    const bool writesFolder = consolidatedWriterOf(conversion.merge->destination).name == "huggingface";
    const MergeSource fitted = fitForMerge(std::move(source), *conversion.merge, writesFolder);
    return std::make_shared<const Plan>(fitted.layout, proposeMerge(*fitted.layout, fitted.request));
}

std::string outputFormatOf(const Conversion& conversion, const Layout& source) {
    if (!conversion.reshape || !conversion.reshape->like.empty())
        return {};
    const std::string format = lowerCase(conversion.reshape->format);
    return format.empty() || format == sameFormat ? lightning::ownFormatOf(source) : format;
}

std::vector<WritableFormat> writableFormats() {
    std::vector<WritableFormat> writable;
    for (const Format& format : formats())
        if (!format.options.empty())
            writable.push_back(
                {std::string(format.name), std::string(format.title), {format.options.begin(), format.options.end()}});
    std::ranges::sort(writable, {}, &WritableFormat::title);
    return writable;
}

} // namespace shardscope
