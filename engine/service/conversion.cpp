// `merge` and `reshape`: the same plan and executor, with different targets.

#include "engine/analysis/verify/verify.h"
#include "engine/conversion/execute.h"
#include "engine/conversion/staging.h"
#include "engine/formats/common/format.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/deepspeed/intact_weights.h"
#include "engine/layout/replicas.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/distributed_writer.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <chrono>

namespace shardscope {
namespace {

TargetOptions targetOf(const MergeRequest& request, const Layout&) {
    const std::string extension = lowerCase(fs::path(request.destination).extension().string());
    for (const std::string_view foreign : {".gguf", ".onnx", ".h5", ".npz", ".ckpt", ".safetensor"})
        if (extension == foreign)
            refuse("`merge` writes x.safetensors, x.pt or a folder, and no {} file", foreign);
    TargetOptions options{.format = extension == ".safetensors"                                        ? "safetensors"
                                    : extension == ".pt" || extension == ".pth" || extension == ".bin" ? "torch"
                                                                                                       : "huggingface",
                          .rules = jsonTextOf(request.source.rules),
                          .optimizer = request.optimizer,
                          .maxShardSize = request.maxShardSize,
                          .trainableOnly = request.trainableOnly,
                          .dropTied = request.dropTied};
    if (!request.dtype.empty()) {
        options.dtype = dtypeNamed(request.dtype);
        if (!options.dtype || !canConvert(DType::Bool, *options.dtype) || !isFloating(*options.dtype))
            refuse("--dtype takes fp32, bf16, fp16 or float64, not '{}'", request.dtype);
    }
    return options;
}

TargetOptions targetOf(const ReshapeRequest& request, const Layout& source) {
    const std::string name = request.format.empty() ? source.format : lowerCase(request.format);
    const auto format = std::ranges::find(formats(), name, &Format::name);
    if (format != formats().end() && format->consolidated)
        refuse("`reshape` writes sharded formats, so give --format deepspeed, universal, dcp or ort; `merge` writes {}",
               format->description);
    // A second checkpoint of the same step in a save folder could be taken for the latest.
    const fs::path saves = source.folder.parent_path();
    if (!request.destination.empty() && !source.tag.empty() && fs::equivalent(request.source.path, saves) &&
        !resolvedDestination(request.destination).lexically_relative(saves).native().starts_with(".."))
        refuse("{} is inside the source; choose another destination", request.destination);
    return {.format = name,
            .dp = request.dp,
            .tp = request.tp,
            .pp = request.pp,
            .ep = request.ep,
            .zeroStage = request.zeroStage,
            .subGroupSize = request.subGroupSize,
            .maxGroupSize = request.maxGroupSize,
            .partition = request.partition,
            .rules = jsonTextOf(request.source.rules),
            .set = request.set};
}

/// Whether the damage is all in what only resuming needs.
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
        else if (const std::optional<fs::path> model = deepspeed::gatheredModelOf(source))
            lines.push_back(fmt::format("{} lies beside the shards, and can be merged by itself.", model->string()));
        failInLines(std::move(lines));
    }
}

template <class Request>
std::shared_ptr<const Plan> planFor(const Request& request, std::shared_ptr<const Layout> source) {
    const bool isOfWeightsAlone = [&] {
        if constexpr (std::is_same_v<Request, MergeRequest>)
            return !request.optimizer;
        return false;
    }();
    const auto isHarmless = [&](const Finding& finding) {
        if (finding.severity != Severity::Error || (isOfWeightsAlone && sparesWeights(*source, finding)))
            return true;
        return request.write.allowLoss &&
               (finding.code == finding::missingOptimizer || finding.code == finding::unfinishedSave ||
                finding.code == finding::missingResumeState);
    };
    if (std::is_same_v<Request, MergeRequest> && request.write.allowLoss && !source->whole())
        if (std::shared_ptr<const Layout> weights = deepspeed::intactWeightsOf(*source))
            source = std::move(weights);
    if (!std::ranges::all_of(source->findings, isHarmless))
        refuseDamaged(*source);
    return std::make_shared<const Plan>(source, proposeTarget(*source, targetOf(request, *source)));
}

std::shared_ptr<const Layout> withMeans(const Layout& source, const std::vector<Finding>& differences) {
    auto layout = std::make_shared<Layout>(source);
    std::set<std::pair<std::string, std::string>> differing;
    for (const Finding& finding : differences)
        differing.emplace(finding.tensors.front(), finding.role);
    for (Tensor& tensor : layout->tensors) {
        for (Content& content : tensor.contents) {
            if (!differing.contains({tensor.name, content.role}))
                continue;
            if (!isFloating(content.dtype))
                refuse("the copies of {} are {}, which has no mean; give --replicas first", tensor.name,
                       nameOf(content.dtype));
            content.combine = Combine::Mean;
        }
    }
    return layout;
}

std::vector<std::string> listed(std::vector<std::string> lines) {
    constexpr std::size_t mostShown = 8;
    if (lines.size() > mostShown) {
        lines[mostShown] = fmt::format("and {} more", lines.size() - mostShown);
        lines.resize(mostShown + 1);
    }
    return lines;
}

/// What only the destination's folder shows.
std::vector<std::string> warningsFromFiles(const Plan& plan, const fs::path& destination, bool force) {
    std::vector<std::string> warnings;
    const Layout& output = plan.target().layout;
    if (const std::vector<std::string> lost = force ? entriesLostBy(output, destination) : std::vector<std::string>();
        !lost.empty())
        warnings.push_back(fmt::format("replacing {} deletes its {}", destination.string(), joinFirst(lost)));
    return warnings;
}

template <class Request>
ConversionReply convert(const Request& request, Recipe recipe, Context& context) {
    const auto start = std::chrono::steady_clock::now();
    const WriteOptions& write = request.write;
    const DistributedWriter writer(write);
    std::shared_ptr<const Plan> plan = planOf(request, context);
    const ExecuteOptions options = executeOptionsOf(write);
    const Target& target = plan->target();
    const fs::path destination = resolvedDestination(request.destination);
    ConversionReply reply{.source = pathOf(plan->source()),
                          .destination = destination,
                          .format = target.layout.format,
                          .topology = target.layout.topology,
                          .diskBytes = plan->outputBytes(),
                          .memoryBytes = bufferBytes(options),
                          .settings = target.settings,
                          .losses = target.losses,
                          .warnings = target.warnings,
                          .obstacles =
                              destinationObstacles(plan->source(), destination, plan->outputBytes(), write.force),
                          .ranks = writer.ranks()};
    for (const File& file : target.layout.files)
        reply.files.push_back({target.singleFile ? destination.filename().string() : file.name, file.stamp.size});
    if (target.singleFile && fs::is_directory(destination) && !fs::is_empty(destination))
        refuse("{} is a folder, and one file would replace it", destination.string());
    reply.obstacles.insert(reply.obstacles.begin(), target.obstacles.begin(), target.obstacles.end());
    std::vector<std::string> reasons;
    for (const Finding& obstacle : reply.obstacles)
        reasons.push_back(fmt::format("{}{}. {}", reasons.empty() ? "" : "Also, ", obstacle.message, obstacle.advice));
    if (!write.dryRun && !reasons.empty())
        refuseInLines(std::move(reasons));
    // Masters that the plan leaves out as damaged can still show that a model file is another run's.
    const std::shared_ptr<const Layout> damaged = plan->source().whole() ? nullptr : context.open(request.source);
    const std::vector<Finding> foreign =
        deepspeed::findForeignFiles(damaged ? *damaged : plan->source(), context.task).findings;
    if (!write.dryRun)
        deepspeed::requireOneSave(plan->source(), foreign);
    reply.obstacles.insert(reply.obstacles.end(), foreign.begin(), foreign.end());
    if (!write.dryRun && !write.allowLoss && !reply.losses.empty())
        refuseWithList("the output would lose:", listed(reply.losses), "Give --allow-loss to write it all the same.");

    std::ranges::move(warningsFromFiles(*plan, destination, write.force), std::back_inserter(reply.warnings));
    const std::vector<Finding> differences = compareReplicas(plan->source(), plan->inputs(), context.task);
    std::vector<std::string> messages;
    for (const Finding& finding : differences) {
        messages.push_back(finding.message);
        if (write.replicas == ReplicaChoice::Stop)
            reply.obstacles.push_back(finding);
        else
            reply.warnings.push_back(fmt::format("{}; the {} is written", finding.message, nameOf(write.replicas)));
    }
    if (!write.dryRun) {
        if (!reply.obstacles.empty())
            failWithList("copies that should be equal are not:", listed(messages), differences.front().advice);
        if (!differences.empty() && write.replicas == ReplicaChoice::Mean) {
            recipe.means = differences;
            plan = planFor(request, withMeans(plan->source(), differences));
        }
        writer.alone() ? execute(*plan, destination, options, context.task)
                       : writer.write(*plan, recipe, destination, context.task);
        reply.written = true;
    }
    reply.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return reply;
}

} // namespace

std::shared_ptr<const Plan> planOf(const MergeRequest& request, Context& context) {
    return planFor(request, context.open(request.source));
}

std::shared_ptr<const Plan> planOf(const ReshapeRequest& request, Context& context) {
    return planFor(request, context.open(request.source));
}

std::shared_ptr<const Plan> planOf(const Recipe& recipe, Context& context) {
    return recipe.conversion.visit([&](const auto& request) {
        const std::shared_ptr<const Layout> source = context.open(request.source);
        return planFor(request, recipe.means.empty() ? source : withMeans(*source, recipe.means));
    });
}

ExecuteOptions executeOptionsOf(const WriteOptions& write) {
    return {.memory = write.memory.value_or(ExecuteOptions().memory), .sync = write.sync, .force = write.force};
}

ConversionReply handle(const MergeRequest& request, Context& context) {
    return convert(request, {{.merge = request}}, context);
}

ConversionReply handle(const ReshapeRequest& request, Context& context) {
    return convert(request, {{.reshape = request}}, context);
}

} // namespace shardscope
