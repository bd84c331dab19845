// `merge` and `reshape` make these checks between making a plan and executing it.

#include "engine/conversion/destination.h"
#include "engine/conversion/edits/apply.h"
#include "engine/conversion/planning.h"
#include "engine/edits/replica_sum.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/several_models.h"
#include "engine/layout/replicas.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/distributed_writer.h"
#include "engine/support/background_check.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <chrono>

namespace shardscope {
namespace {

constexpr std::size_t mostListed = 8;

ConversionReply describePlan(const Plan& plan, const Location& destination, const WriteOptions& write) {
    const Target& target = plan.target();
    if (target.singleFile && !destination.listIfReadable().empty())
        refuse("{} is a folder, and one file would replace it", destination.string());
    ConversionReply reply{.source = plan.source().location().string(),
                          .destination = destination.string(),
                          .format = target.layout.format,
                          .topology = target.layout.topology,
                          .diskBytes = plan.totalBytes(),
                          .settings = target.settings,
                          .losses = target.dropped,
                          .warnings = target.warnings,
                          .obstacles = target.obstacles};
    reply.mapping = plan.source().mapping;
    if (plan.source().edits)
        reply.changes = plan.source().edits->changes;
    for (const Plan* each : plan.withOthers())
        for (const File& file : each->target().layout.files)
            reply.files.push_back({target.singleFile ? destination.name() : file.name, file.stamp.size});
    std::ranges::move(destinationObstacles(plan.source(), destination, plan.totalBytes(), write.force),
                      std::back_inserter(reply.obstacles));
    return reply;
}

void refuseObstacles(const std::vector<Finding>& obstacles) {
    std::vector<std::string> reasons;
    for (const Finding& obstacle : obstacles)
        reasons.push_back(fmt::format("{}{}. {}", reasons.empty() ? "" : "Also, ", obstacle.message, obstacle.advice));
    if (!reasons.empty())
        refuseInLines(std::move(reasons));
}

/// Lists the plans of the models in the source's folder. A new copy of the edited model is none of them.
std::vector<const Plan*> plansOfModels(const Plan& plan) {
    std::vector<const Plan*> plans = plan.withOthers();
    std::erase_if(plans, [&](const Plan* each) { return each != &plan && each->source().edits; });
    return plans;
}

/// Finds the files of other saves among all that the plan reads. A real run stops at the first checkpoint with any.
std::vector<Finding> foreignFilesIn(const Plan& plan, const Layout& stored, bool isDryRun, Task& task) {
    const PendingEdits edits = plan.source().edits.value_or(PendingEdits());
    // Masters that the plan leaves out as damaged can still show that a model file is another run's.
    std::vector<const Layout*> models;
    for (const Plan* each : plansOfModels(plan))
        models.push_back(each == &plan ? &stored : &each->source());
    for (const auto& [name, input] : edits.inputs)
        models.push_back(input.get());
    std::vector<Finding> all;
    for (const Layout* model : models) {
        std::vector<Finding> foreign = deepspeed::findForeignFiles(*model, task).findings;
        std::erase_if(foreign, [&](const Finding& finding) {
            return model == &stored && !finding.tensors.empty() &&
                   std::ranges::all_of(finding.tensors,
                                       [&](const auto& name) { return edits.reconciled.contains(name); });
        });
        if (!isDryRun)
            deepspeed::requireOneSave(*model, foreign);
        all.insert(all.end(), foreign.begin(), foreign.end());
    }
    return all;
}

/// A finding about another model than the first has that model's entry as its key.
std::vector<Finding> compareReplicasOf(const Plan& plan, Task& task) {
    std::vector<Finding> differences;
    for (const Plan* each : plansOfModels(plan)) {
        for (Finding& finding : compareReplicas(each->source(), each->inputs(), task)) {
            if (each != &plan) {
                finding.key = each->source().entry.name();
                finding.message = aboutModel(each->source(), finding.message);
            }
            differences.push_back(std::move(finding));
        }
    }
    return differences;
}

std::shared_ptr<const Layout> withMeans(const Layout& model, const std::vector<Finding>& means,
                                        const std::string& key) {
    std::vector<Finding> own = means;
    std::erase_if(own, [&](const Finding& finding) { return finding.key != key; });
    Layout averaged = withAveragedReplicas(model, own);
    for (std::shared_ptr<const Layout>& other : averaged.otherModels)
        other = withMeans(*other, means, other->entry.name());
    return std::make_shared<const Layout>(std::move(averaged));
}

/// A second checkpoint of the same step in a save folder could be taken for the latest.
void refuseSaveFolder(const ReshapeRequest& request, const Layout& source, const Location& destination) {
    const Location saves = source.folder.parent();
    if (!source.tag.empty() && Location(request.source.path).resolved() == saves && destination.isWithin(saves))
        refuse("{} is inside the source; choose another destination", request.destination);
}

} // namespace

ConversionReply convert(const Conversion& conversion, Context& context) {
    const auto start = std::chrono::steady_clock::now();
    ProcessBudget budget(conversion.write());
    const DistributedWriter writer(conversion.write());
    const std::shared_ptr<const Layout> source = context.open(conversion.source().unedited());
    std::shared_ptr<const Plan> plan = planOf({conversion}, source, context);
    const Location destination = resolvedDestination(conversion.destination());
    if (conversion.reshape)
        refuseSaveFolder(*conversion.reshape, *source, destination);
    const WriteOptions write = budget.forBuffers(*plan, destination);
    ConversionReply reply = describePlan(*plan, destination, write);
    reply.memoryBytes = budget.total();
    reply.ranks = writer.ranks();
    if (!write.dryRun)
        refuseObstacles(reply.obstacles);

    // Sampling a distant source takes many round trips, which the copying need not wait for.
    std::optional<BackgroundCheck> oneSave;
    if (isDistant(*source) && !write.dryRun && writer.alone())
        oneSave.emplace([plan, source](Task& task) { foreignFilesIn(*plan, *source, false, task); });
    else
        std::ranges::move(foreignFilesIn(*plan, *source, write.dryRun, context.task),
                          std::back_inserter(reply.obstacles));
    if (!write.dryRun && !write.allowLoss && !reply.losses.empty())
        refuseWithList("the output would drop:", shortened(reply.losses, mostListed),
                       "Give --allow-loss to write it all the same.");
    if (write.force)
        if (const std::vector<std::string> deleted = entriesDeletedBy(*plan, destination); !deleted.empty())
            reply.warnings.push_back(
                fmt::format("replacing {} deletes its {}", destination.string(), joinFirst(deleted)));

    const std::vector<Finding> differences = compareReplicasOf(*plan, context.task);
    // A file of another run would explain them, and no choice among replicas mends that.
    if (oneSave && !differences.empty())
        oneSave->finish(context.task);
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
            failWithList("copies that should be equal are not:", shortened(messages, mostListed),
                         differences.front().advice);
        const PlanInputs recipe{conversion,
                                write.replicas == ReplicaChoice::Mean ? differences : std::vector<Finding>()};
        if (!recipe.means.empty())
            plan = planOf(recipe, source, context);
        if (!recipe.means.empty() && plan->source().edits && !compareReplicasOf(*plan, context.task).empty())
            refuse("--replicas mean cannot follow a tensor through these edits; write the mean first, and edit that");
        writer.alone() ? execute(*plan, destination, write, context.task, oneSave ? &*oneSave : nullptr)
                       : writer.write(*plan, recipe, destination, context.task);
        reply.written = true;
    }
    reply.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return reply;
}

std::shared_ptr<const Plan> planOf(const PlanInputs& recipe, const std::shared_ptr<const Layout>& stored,
                                   Context& context) {
    const auto averaged = [&](const std::shared_ptr<const Layout>& layout) {
        return recipe.means.empty() ? layout : withMeans(*layout, recipe.means, "");
    };
    const CheckpointRef source = recipe.conversion.source();
    if (source.edits.empty())
        return planConversion(recipe.conversion, averaged(stored));
    // A mean goes by the name that its tensor had when it was read, which may be before or after a rename.
    const auto open = [&](const CheckpointRef& input) { return averaged(context.open(input)); };
    return planConversion(recipe.conversion,
                          averaged(std::make_shared<const Layout>(
                              withEdits(*averaged(stored), source, open, outputFormatOf(recipe.conversion, *stored)))));
}

ConversionReply handle(const MergeRequest& request, Context& context) {
    return convert({.merge = request}, context);
}

ConversionReply handle(const ReshapeRequest& request, Context& context) {
    return convert({.reshape = request}, context);
}

FormatsReply handle(const FormatsRequest&, Context&) {
    return {writableFormats(), editsVersion};
}

} // namespace shardscope
