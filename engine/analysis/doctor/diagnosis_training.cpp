#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/support/text.h"

#include <cmath>
#include <map>
#include <set>

namespace shardscope {
namespace {

constexpr std::string_view resumeEarlier = "The optimizer's state was reset or never loaded. Resume from an earlier "
                                           "checkpoint, or warm the learning rate up again.";

bool isAllZero(const kernels::Tally* tally) {
    return tally && tally->zeros == tally->count;
}

bool hasMoments(const Tensor& tensor) {
    return std::ranges::any_of(tensor.contents, role::isMoment, &Content::role);
}

class TrainingRules {
public:
    TrainingRules(const Layout& layout, const Examination& examination)
        : m_layout(layout), m_examination(examination), m_updates(updatesOf(layout).value_or(0)) {
        for (const Evidence& evidence : examination.tensors)
            if (evidence.replica == 0 && evidence.readError.empty())
                m_tensors.push_back(&evidence);
    }

    void absentMoments() {
        const std::vector<Tensor>& tensors = m_layout.tensors;
        const bool usesAdam = std::ranges::any_of(
            m_layout.state.groups, [](const ParameterGroup& group) { return group.hyperparameters.find("betas"); });
        std::vector<std::string> lacking;
        for (const Tensor& tensor : tensors)
            if (tensor.kind == TensorKind::Trainable && !hasMoments(tensor) && elementsOf(tensor.shape) > 0)
                lacking.push_back(tensor.name);
        if (std::ranges::none_of(tensors, hasMoments)) {
            if (usesAdam && m_updates > 0)
                findings.push_back(
                    {.code = "moments_absent",
                     .message = fmt::format("the optimizer has no moments after {}", counted(m_updates, "update")),
                     .advice = std::string(resumeEarlier),
                     .tensors = lacking});
            else
                findings.push_back({.severity = m_updates > 0 && !lacking.empty() && m_layout.state.groups.empty()
                                                    ? Severity::Warning
                                                    : Severity::Note,
                                    .code = "moments_absent",
                                    .message = "there are no moments, so only the weights were examined",
                                    .advice = "A run that starts from here starts its optimizer anew."});
        } else if (!lacking.empty() && m_updates > 0 &&
                   std::ranges::count(tensors, TensorKind::Nameless, &Tensor::kind) == 0) {
            findings.push_back(
                {.severity = Severity::Warning,
                 .code = "moments_absent",
                 .message = fmt::format("there are no moments for {} after {}",
                                        counted(std::ssize(lacking), "trainable tensor"), counted(m_updates, "update")),
                 .advice = "Check that the loss depends on them, and that they are in the optimizer.",
                 .tensors = lacking});
        }
    }

    void zeroMoments() {
        // Zero moments are right for an optimizer that has been set back to its first step.
        const std::vector<ParameterGroup>& groups = m_layout.state.groups;
        if (m_updates == 0 ||
            (!groups.empty() && std::ranges::count(groups, 0, &ParameterGroup::step) == std::ssize(groups)))
            return;
        const bool momentumGone = isZeroEverywhere(role::expAvg);
        if (isZeroEverywhere(role::expAvgSq))
            return;
        zeroRanks();
        for (const Evidence* evidence : m_tensors) {
            const bool noVariance = isAllZero(evidence->tallyOf(role::expAvgSq));
            if (!noVariance && (momentumGone || !isAllZero(evidence->tallyOf(role::expAvg))))
                continue;
            const Tensor& tensor = *evidence->tensor;
            if (stepOf(tensor.scalars["step"]) == 0)
                continue;
            const Content& content = *tensor.find(noVariance ? role::expAvgSq : role::expAvg);
            report({.severity = Severity::Warning,
                    .code = "moments_zero",
                    .message = fmt::format("{} ({}) is all zero after {}", tensor.name, content.role,
                                           counted(m_updates, "update")),
                    .advice = "It gets no gradient, or its state was reset. Check that the loss depends on it, and for "
                              "an expert that tokens reach it."},
                   tensor, content, {0, elementsOf(tensor.shape)});
        }
    }

    void outlyingLayers(const std::vector<Layer>& layers) {
        std::vector<UpdateSize> sizes;
        for (const Layer& layer : layers)
            sizes.push_back({layer.statistics.layer, layer.activeUpdateRms, layer.activeElements});
        for (UpdateOutlier& outlier : findUpdateOutliers(sizes)) {
            const Evidence& evidence = *layers[outlier.layer].mostUpdated;
            const kernels::Tally& update = evidence.update;
            const Index at = update.max >= -update.min ? update.maxAt : update.minAt;
            report(std::move(outlier.finding), *evidence.tensor, *evidence.tensor->find(role::expAvg), {at, at + 1});
        }
    }

    void disagreeingSteps() {
        std::map<Index, std::vector<std::string>> groupsByStep;
        for (std::size_t group = 0; group < m_layout.state.groups.size(); ++group)
            if (const std::optional<Index> step = m_layout.state.groups[group].step)
                groupsByStep[*step].push_back(std::to_string(group));
        std::vector<std::string> counts;
        bool disagree = groupsByStep.size() > 1;
        for (const auto& [step, groups] : groupsByStep) {
            counts.push_back(fmt::format("{} in group {}", step, joinFirst(groups)));
            // Some producers count from 1, or run a first step without gradients.
            disagree = disagree || (m_layout.state.step &&
                                    std::abs(static_cast<double>(step) - static_cast<double>(m_updates)) > 1);
        }
        if (disagree && std::ranges::count(m_layout.findings, "step_mismatch", &Finding::code) == 0)
            findings.push_back({.severity = Severity::Warning,
                                .code = "steps_disagree",
                                .message = fmt::format("after {}, the optimizer's own step is {}",
                                                       counted(m_updates, "update"), joinFirst(counts)),
                                .advice = "Its state was reset or comes from another save, unless groups joined later. "
                                          "Bias correction follows its own step."});
    }

    void identicalExperts() {
        struct Expert {
            std::string fingerprint;
            const Evidence* largest = nullptr;
            bool trained = false;
        };
        std::map<std::string_view, Expert, decltype(&naturalLess)> experts(naturalLess);
        for (const Evidence* evidence : m_tensors) {
            const std::string& name = evidence->tensor->name;
            const kernels::Tally* weights = evidence->tallyOf(evidence->tensor->bestWeights());
            if (!weights || expertOf(name).empty())
                continue;
            Expert& expert = experts[expertOf(name)];
            expert.fingerprint += fmt::format("{} {} {} {};", name.substr(expertOf(name).size()), evidence->crc,
                                              weights->sum, weights->squares);
            expert.trained = expert.trained || evidence->update.zeros < evidence->update.count;
            if (!expert.largest || elementsOf(evidence->tensor->shape) > elementsOf(expert.largest->tensor->shape))
                expert.largest = evidence;
        }
        std::map<std::pair<std::string_view, std::string_view>, std::vector<const Expert*>> alike;
        for (const auto& [name, expert] : experts)
            alike[{name.substr(0, name.rfind('.')), expert.fingerprint}].push_back(&expert);
        for (const auto& [key, same] : alike) {
            if (same.size() < 2)
                continue;
            const bool trained = std::ranges::any_of(same, &Expert::trained);
            Finding finding{.severity = trained                    ? Severity::Error
                                        : updatesOf(m_layout) == 0 ? Severity::Note
                                                                   : Severity::Warning,
                            .code = "identical_experts",
                            .advice = trained ? "Trained experts cannot be equal: one was saved or converted in place "
                                                "of the others. Go back to the source."
                                              : "Experts start as copies. After training, this means that no token "
                                                "reached them, or that one replaced the others."};
            std::vector<std::string> numbers;
            for (const Expert* expert : same) {
                numbers.emplace_back(expertOf(expert->largest->tensor->name).substr(key.first.size() + 1));
                if (expert != same.back())
                    finding.tensors.push_back(expert->largest->tensor->name);
            }
            finding.message = fmt::format("experts {} of {} have identical weights", joinFirst(numbers, 8), key.first);
            const Tensor& tensor = *same.back()->largest->tensor;
            report(std::move(finding), tensor, *tensor.bestWeights(), {0, elementsOf(tensor.shape)});
        }
    }

    void collapsedLossScale() {
        const TrainingState& state = m_layout.state;
        // Without DeepSpeed, a trainer has PyTorch's GradScaler in a file of its own.
        const std::optional<double> ofTrainer =
            isOfHuggingFace(m_layout) ? py::scalarOf(loadTrainerFile(m_layout, scalerFile)["scale"]) : std::nullopt;
        if (!state.lossScale && !ofTrainer)
            return;
        const double scale = ofTrainer ? *ofTrainer : *state.lossScale;
        const bool dynamic = ofTrainer || (state.lossScaler.find("scale_window") &&
                                           (!state.lossScaler.find("dynamic") || state.lossScaler["dynamic"].truth()));
        const double floor = py::scalarOf(state.lossScaler["min_scale"]).value_or(1);
        if (std::optional<Finding> finding = judgeLossScale(scale, floor, dynamic))
            findings.push_back(std::move(*finding));
    }

    std::vector<Finding> findings;

private:
    void report(Finding finding, const Tensor& tensor, const Content& content, Range elements) {
        locate(finding, m_layout, tensor, content, elements, elements.begin);
        findings.push_back(std::move(finding));
    }

    /// Also reports the moment if it is zero everywhere.
    bool isZeroEverywhere(std::string_view moment) {
        Finding finding{.code = "moments_zero", .advice = std::string(resumeEarlier), .role = std::string(moment)};
        for (const Evidence* evidence : m_tensors) {
            if (isAllZero(evidence->tallyOf(moment)))
                finding.tensors.push_back(evidence->tensor->name);
            else if (evidence->tallyOf(moment))
                return false;
        }
        if (finding.tensors.empty())
            return false;
        finding.message = fmt::format("{} is all zero in every tensor after {}", moment, counted(m_updates, "update"));
        findings.push_back(std::move(finding));
        return true;
    }

    /// A rank may hold nothing but unused rows. Zeros that end exactly where its shard does are no such coincidence.
    void zeroRanks() {
        const std::vector<int>& ranks = m_examination.ranksWithoutVariance;
        std::set<int> reported;
        for (const Evidence* evidence : m_tensors) {
            const kernels::Tally* variance = evidence->tallyOf(role::expAvgSq);
            if (ranks.empty() || !variance || variance->zeros == 0 || isAllZero(variance))
                continue;
            const Tensor& tensor = *evidence->tensor;
            const Content& content = *tensor.find(role::expAvgSq);
            std::vector<OwnedRange> runs = ownersOf(m_layout, tensor, content, {0, variance->count});
            std::erase_if(runs, [&](const OwnedRange& run) { return !std::ranges::binary_search(ranks, run.rank); });
            Index held = 0;
            for (const OwnedRange& run : runs)
                held += run.range.size();
            const bool fillsRows =
                tensor.shape.size() > 1 && evidence->idleRows * (variance->count / tensor.shape.front()) == held;
            for (const OwnedRange& run : runs)
                if (held == variance->zeros && !fillsRows && reported.insert(run.rank).second)
                    report({.code = "moments_zero",
                            .message = fmt::format(
                                "all the variance that rank {} holds is zero after {}, unlike the rest of {}", run.rank,
                                counted(m_updates, "update"), tensor.name),
                            .advice = std::string(resumeEarlier)},
                           tensor, content, run.range);
        }
    }

    const Layout& m_layout;
    const Examination& m_examination;
    Index m_updates;
    /// This lists the first replica of each tensor that could be read.
    std::vector<const Evidence*> m_tensors;
};

} // namespace

std::optional<Finding> judgeLossScale(double scale, double floor, bool dynamic) {
    constexpr double lowScale = 4;
    const bool broken = !std::isfinite(scale) || scale <= 0;
    if (!broken && !(dynamic && scale <= std::max(floor, lowScale)))
        return std::nullopt;
    return Finding{.severity = broken || scale <= std::min(floor, 1.0) ? Severity::Error : Severity::Warning,
                   .code = "loss_scale_collapsed",
                   .message = fmt::format("the loss scale is down to {}; its minimum is {}", scale, floor),
                   .advice = "Gradients overflow at almost every step, so training has stalled. Resume from an earlier "
                             "checkpoint with a lower learning rate, or in bf16."};
}

std::optional<Index> updatesOf(const Layout& layout) {
    std::optional<Index> updates = layout.state.step;
    if (const py::Value& skipped = layout.state.other["skipped_steps"]; updates > 0 && skipped.kind() == py::Kind::Int)
        return *updates - std::clamp<Index>(skipped.integer(), 0, *updates);
    for (const ParameterGroup& group : layout.state.groups)
        if (!layout.state.step && group.step > 1)
            updates = std::max(updates, group.step);
    return updates;
}

std::vector<Finding> diagnoseTraining(const Layout& layout, const Examination& examination,
                                      const std::vector<Layer>& layers) {
    TrainingRules rules(layout, examination);
    if (layout.whole())
        rules.absentMoments();
    rules.zeroMoments();
    rules.collapsedLossScale();
    rules.identicalExperts();
    rules.disagreeingSteps();
    rules.outlyingLayers(layers);
    return std::move(rules.findings);
}

} // namespace shardscope
