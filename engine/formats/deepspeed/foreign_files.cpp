#include "engine/formats/deepspeed/foreign_files.h"

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/consolidated/consolidated.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/master_sample.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

constexpr const char* code = "foreign_shard";
/// Fewer may be a scalar that the run clamps after each step, or a flipped bit, which the CRCs name better.
constexpr Index fewestDiffering = 3;
/// Stochastic rounding would not round this many masters in a row to the nearest.
constexpr Index proofOfRounding = 64;

/// torch.save names the folder in its archive after the file, so a file keeps the name that its rank gave it.
std::string savedNameOf(const File& file) try {
    constexpr std::size_t nameOffset = 30;
    const std::string head = file.location.open()->readString(0, std::min<Index>(file.stamp.size, 128));
    const std::size_t end = head.find('/', nameOffset);
    return head.starts_with("PK\3\4") && end != std::string::npos ? head.substr(nameOffset, end - nameOffset) + ".pt"
                                                                  : "";
} catch (const Error&) {
    return {};
}

/// People add and remove the prefix in order to resume in another precision.
std::optional<std::vector<int>> ranksIn(std::string_view name, std::string_view pattern) {
    constexpr std::string_view prefix = "bf16_";
    return matchNumbers(name.substr(name.starts_with(prefix) ? prefix.size() : 0), pattern);
}

std::vector<Finding> filesOfOtherRanks(const Layout& layout) {
    std::vector<std::string_view> patterns{"zero_pp_rank_{}_mp_rank_{}_optim_states.pt", "mp_rank_{}_model_states.pt"};
    // Without frozen parameters, one rank's ZeRO-3 model file can stand in for another's.
    if (std::ranges::count(layout.tensors, TensorKind::Frozen, &Tensor::kind) > 0)
        patterns.emplace_back("zero_pp_rank_{}_mp_rank_{}_model_states.pt");
    std::vector<std::optional<Finding>> results(layout.files.size());
    forEachFile(layout, std::ssize(layout.files), [&](Index index) {
        const File& file = layout.files[index];
        for (const std::string_view pattern : patterns) {
            const auto ranks = file.status == FileStatus::Ok ? ranksIn(file.name, pattern) : std::nullopt;
            const std::string saved = ranks ? savedNameOf(file) : "";
            if (const auto savedRanks = ranksIn(saved, pattern); savedRanks && savedRanks != ranks)
                results[index] =
                    Finding{.code = code,
                            .message = fmt::format("{} is another rank's file: it was saved as {}", file.name, saved),
                            .advice = "Give each file the name that it was saved under, or restore it from a copy.",
                            .file = file.name,
                            .rank = file.rank};
        }
    });
    std::vector<Finding> findings;
    for (std::optional<Finding>& result : results)
        if (result)
            findings.push_back(std::move(*result));
    return findings;
}

/// Names the feature of the run, if any, under which the weights are not their masters, rounded.
std::string whyWeightsDiffer(const Layout& layout) {
    const py::Value& config = layout.state.other["ds_config"];
    const py::Value& quantization = config["compression_training"]["weight_quantization"]["shared_parameters"];
    if ((quantization["enabled"].truth() && !quantization["quantize_weight_in_forward"].truth()) ||
        config["quantize_training"]["enabled"].truth())
        return "quantizes its weights after each step";
    if (!config["zero_optimization"]["zenflow"].isNone())
        return "updates weights ahead of their masters (ZenFlow)";
    if (layout.topology.zeroStage == 3 && config["zero_optimization"]["zero_quantized_weights"].truth())
        return "quantizes the weights that it gathers";
    return {};
}

/// A weight next to the right one counts only where other files show that the optimizer rounds to the nearest.
std::vector<Agreement> disagreeing(std::vector<Agreement> agreements) {
    const bool roundsToNearest = std::ranges::any_of(
        agreements, [](const Agreement& each) { return each.differing == 0 && each.inexact >= proofOfRounding; });
    std::erase_if(agreements, [&](const Agreement& each) {
        return (roundsToNearest ? each.differing : each.far) < fewestDiffering;
    });
    return agreements;
}

Finding findingOf(const Layout& layout, const Agreement& found, const std::string& weights, FileId blamed,
                  std::string_view wayOn) {
    return {.code = code,
            .message = fmt::format("the masters in {} do not round to the weights in {}: {} of a sample of {} differ, "
                                   "as in {}, where one is {:.6g} and its weight {:.6g}",
                                   layout.files[found.masterFile].name, weights, found.differing, found.values,
                                   found.tensors.front(), found.master, found.weight),
            .advice = fmt::format("One of the two is from another run or rank, or the weights were changed after the "
                                  "last step. Restore the right file, or use another checkpoint. {}",
                                  wayOn),
            .file = layout.files[blamed].name,
            .rank = layout.files[blamed].rank,
            .tensors = found.tensors,
            .role = std::string(role::master)};
}

std::vector<Finding> againstModelFiles(const Layout& layout, Task& task) {
    const std::vector<Agreement> agreements = sampleMasters(layout, layout, task);
    std::set<FileId> vouchedFor;
    for (const Agreement& each : agreements)
        if (each.differing == 0 && each.values > 0)
            vouchedFor.insert({each.masterFile, each.weightFile});
    std::vector<Finding> findings;
    for (const Agreement& found : disagreeing(agreements)) {
        const bool blamesWeights = vouchedFor.contains(found.masterFile) && !vouchedFor.contains(found.weightFile);
        findings.push_back(findingOf(
            layout, found, layout.files[found.weightFile].name, blamesWeights ? found.weightFile : found.masterFile,
            "With the optimizer files moved away, `merge --allow-loss` writes the weights in training precision."));
    }
    return findings;
}

/// The Trainer gathers its model at the step of the shards. Elsewhere, a model beside them may be of any step.
bool isOfSameStep(const Layout& layout, const Location& model) try {
    return (model.parent() / trainerStateFile).readJson()["global_step"].integer() == layout.state.step;
} catch (const Error&) {
    return false;
}

/// Returns nothing if no model that is known to be of this step lies beside the shards.
std::optional<std::vector<Finding>> againstGatheredModel(const Layout& layout, Task& task) {
    const std::optional<Location> path = gatheredModelOf(layout);
    if (!path)
        return std::nullopt;
    Layout model;
    try {
        Listing listing = Listing::of(path->parent());
        listing.chosen = path->name();
        const OpenOptions options;
        LayoutBuilder builder(std::move(listing), options, task);
        consolidated::read(builder);
        model = builder.finish();
    } catch (const Error&) {
        return std::nullopt;
    }
    const std::vector<Agreement> agreements = sampleMasters(layout, model, task);
    const bool fitsSomeRank = std::ranges::any_of(
        agreements, [](const Agreement& each) { return each.differing == 0 && each.values >= proofOfRounding; });
    // transformers rearranges a few tensors of some models as it saves them, so those alone prove nothing.
    const bool fitsNowhere =
        std::ranges::all_of(agreements, [](const Agreement& each) { return 2 * each.far > each.values; });
    if (!fitsSomeRank && (agreements.empty() || !fitsNowhere || !isOfSameStep(layout, *path)))
        return std::nullopt;
    std::vector<Finding> findings;
    for (const Agreement& found : disagreeing(agreements))
        findings.push_back(findingOf(layout, found, path->name(), found.masterFile,
                                     "If the gathered model is the stray, move it away."));
    return findings;
}

} // namespace

std::optional<Location> gatheredModelOf(const Layout& layout) {
    for (const Location& folder : {layout.folder, layout.folder.parent()})
        for (const std::string_view name : exportedModelFiles)
            if (layout.topology.zeroStage == 3 && (folder / name).isFile())
                return folder / name;
    return std::nullopt;
}

ForeignFiles findForeignFiles(const Layout& layout, Task& task) {
    if (!dynamic_cast<const Details*>(layout.details.get()))
        return {};
    const bool isUniversal = layout.format == "universal";
    if (std::vector<Finding> renamed = isUniversal ? std::vector<Finding>() : filesOfOtherRanks(layout);
        !renamed.empty())
        return {std::move(renamed)};
    constexpr std::string_view question = "whether an optimizer file is from another run at the same step";
    if (const std::string reason = whyWeightsDiffer(layout); !reason.empty())
        return {{}, fmt::format("{}: this run {}", question, reason)};
    const auto hasWeights = [](const Tensor& tensor) { return tensor.find(role::master) && tensor.find(role::weight); };
    if (layout.topology.zeroStage != 3 || std::ranges::any_of(layout.tensors, hasWeights))
        return {againstModelFiles(layout, task)};
    if (std::optional<std::vector<Finding>> findings = againstGatheredModel(layout, task))
        return {std::move(*findings)};
    return {{}, fmt::format("{}: ZeRO-3 saves no weights to hold its masters against", question)};
}

void requireOneSave(const Layout& layout, const std::vector<Finding>& foreign) {
    constexpr std::size_t mostShown = 4;
    if (foreign.empty())
        return;
    std::vector<std::string> lines;
    for (const Finding& finding : foreign)
        lines.push_back(finding.message);
    failWithList(fmt::format("the files in {} do not belong together:", layout.folder.string()),
                 shortened(lines, mostShown, ", which `shardscope verify --deep` lists"), foreign.front().advice);
}

void requireOneSave(const Layout& layout) {
    Task task;
    requireOneSave(layout, findForeignFiles(layout, task).findings);
}

} // namespace shardscope::deepspeed
