#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/analysis/verify/non_finite.h"
#include "engine/analysis/verify/verify.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/deepspeed/intact_weights.h"
#include "engine/formats/deepspeed/master_sample.h"

#include <cmath>

namespace shardscope {
namespace {

class Prescriber {
public:
    Prescriber(const Layout& layout, const Examination& examination) : m_layout(layout) {
        for (const Evidence& evidence : examination.tensors) {
            m_limits.emplace(evidence.tensor->name, evidence.limit);
            const kernels::Tally* variance = evidence.tallyOf(role::expAvgSq);
            m_hasVariance |= variance && variance->finite() > variance->zeros && variance->max > 0;
        }
    }

    std::optional<Edit> fixFor(const Finding& finding) const {
        if (finding.severity == Severity::Note)
            return std::nullopt;
        if (const auto file = std::ranges::find(m_layout.files, finding.file, &File::name);
            finding.role.empty() && file != m_layout.files.end() && deepspeed::isLostShard(*file))
            return Edit{.edit = EditKind::RebuildShards};
        if (finding.code == "loss_scale_collapsed")
            return Edit{.edit = EditKind::Set, .setting = fmt::format("loss_scale={}", initialLossScale())};
        if (finding.tensors.empty() || role::isCompressionState(finding.role))
            return std::nullopt;
        const std::vector tensors{globOfName(finding.tensors.front())};
        const bool isOfMoments = role::isMoment(finding.role);
        const bool isBroken = finding.code == nonFiniteCode || finding.code == "negative_variance";
        const bool explodes = finding.code == "update_explodes" && m_limits.at(finding.tensors.front()).reachable > 0;
        // Without any variance, nothing shows what size of gradients a repaired one should expect.
        if (!m_hasVariance && finding.role == role::expAvgSq &&
            (isBroken || explodes || finding.code == "moments_zero"))
            return Edit{.edit = EditKind::ResetOptimizer, .tensors = {"*"}};
        if (isBroken)
            return Edit{.edit = isOfMoments ? EditKind::RepairMoments : EditKind::RepairWeights, .tensors = tensors};
        if (explodes)
            return Edit{.edit = EditKind::RepairMoments,
                        .tensors = tensors,
                        .limit = m_limits.at(finding.tensors.front()).alarm};
        if (finding.code == "master_mismatch")
            return Edit{.edit = EditKind::RoundMasters, .tensors = tensors};
        if (finding.code == "replicas_differ")
            return Edit{.edit = EditKind::JoinReplicas, .tensors = tensors};
        return std::nullopt;
    }

private:
    /// A dynamic scaler halves a scale that is too high within a few steps, and needs thousands to double a low one.
    double initialLossScale() const {
        const py::Value& power = m_layout.state.other["ds_config"]["fp16"]["initial_scale_power"];
        return std::ldexp(1.0, static_cast<int>(std::clamp<Index>(stepOf(power).value_or(16), 8, 32)));
    }

    const Layout& m_layout;
    std::unordered_map<std::string_view, UpdateLimit> m_limits;
    bool m_hasVariance = false;
};

/// Joins the fixes of one kind into one edit. Copies are made to agree first, so that the later edits read one value.
std::vector<Edit> joinedFixes(const std::vector<Finding>& findings, bool hasInput) {
    constexpr std::array sequence{EditKind::JoinReplicas,  EditKind::RepairWeights,  EditKind::RoundMasters,
                                  EditKind::RepairMoments, EditKind::ResetOptimizer, EditKind::Set};
    std::map<std::pair<std::ptrdiff_t, std::optional<double>>, std::pair<Edit, std::set<std::string>>> joined;
    for (const Finding& finding : findings) {
        for (const Json& entry : finding.fix) {
            Edit fix = editOf(entry);
            // An earlier checkpoint's moments are a better start than none.
            if (fix.edit == EditKind::ResetOptimizer && hasInput && finding.code == nonFiniteCode)
                fix.edit = EditKind::RepairMoments;
            auto& [edit, listed] = joined[{std::ranges::find(sequence, fix.edit) - sequence.begin(), fix.limit}];
            std::vector<std::string> tensors = std::move(edit.tensors);
            std::vector<std::string> records = std::move(edit.records);
            std::ranges::move(fix.records, std::back_inserter(records));
            fix.records = std::move(records);
            if (!fix.tensors.empty() && listed.insert(fix.tensors.front()).second)
                tensors.push_back(fix.tensors.front());
            edit = std::move(fix);
            edit.tensors = listed.contains("*") ? std::vector<std::string>{"*"} : std::move(tensors);
        }
    }
    std::vector<Edit> edits;
    for (auto& [key, fix] : joined)
        edits.push_back(std::move(fix.first));
    if (std::ranges::count(edits, EditKind::ResetOptimizer, &Edit::edit) > 0)
        std::erase_if(edits, [](const Edit& edit) { return edit.edit == EditKind::RepairMoments; });
    return edits;
}

/// If most masters of a file disagree with their weights, one of the two files is from another save. Nothing shows
/// which, so neither may overwrite the other.
std::vector<Finding> filesOfOtherSaves(const Layout& layout, Task& task) {
    std::vector<Finding> foreign = deepspeed::findForeignFiles(layout, task).findings;
    const auto isThroughout = [](const deepspeed::Agreement& each) {
        return 2 * each.far > each.values && each.tensors.size() > 1 && std::isfinite(each.master) &&
               std::isfinite(each.weight);
    };
    if (!foreign.empty() && std::ranges::none_of(deepspeed::sampleMasters(layout, layout, task), isThroughout))
        std::erase_if(foreign, [](const Finding& finding) { return !finding.tensors.empty(); });
    for (Finding& finding : foreign)
        if (!finding.tensors.empty())
            finding.advice +=
                R"( If the masters are right, the edit {"edit": "round_masters", "tensors": "*"} says so.)";
    return foreign;
}

void appendErrors(std::vector<Finding>& errors, std::vector<Finding> findings) {
    for (Finding& finding : findings)
        if (finding.severity == Severity::Error && finding.fix.empty())
            errors.push_back(std::move(finding));
}

std::vector<Finding> examineEditedTensors(Layout layout, bool hasInput, Task& task) {
    std::vector<std::size_t> edited;
    for (std::size_t position = 0; position < layout.tensors.size(); ++position)
        if (layout.edits->tensors.contains(layout.tensors[position].name))
            edited.push_back(position);
    keepTensors(layout, edited);
    std::vector<Finding> findings = diagnoseValues(layout, examine(layout, nullptr, task));
    for (Finding& finding : findings)
        if (finding.code == nonFiniteCode)
            finding.advice = hasInput
                                 ? "The checkpoint of --from has no finite value there either; give an earlier one."
                                 : "No other file of the checkpoint has these weights, and they are never invented. "
                                   "Give an earlier checkpoint with --from.";
    return findings;
}

} // namespace

void proposeFixes(std::vector<Finding>& findings, const Layout& layout, const Examination& examination) {
    const Prescriber prescriber(layout, examination);
    for (Finding& finding : findings)
        if (const std::optional<Edit> fix = prescriber.fixFor(finding))
            finding.fix = {entryOf(*fix)};
}

RepairReply planRepair(const RepairRequest& request, const OpenFunction& open, Task& task) {
    RepairReply reply{request.checkpoint};
    std::shared_ptr<const Layout> layout = open(reply.repaired);
    const bool hasInput = !request.from.empty();
    if (hasInput)
        open({.path = request.from}); // A mistyped path is refused even if nothing needs it.
    const auto apply = [&](std::vector<Finding> findings) {
        appendErrors(reply.remaining, findings);
        std::erase_if(findings, [](const Finding& finding) { return finding.fix.empty(); });
        for (Edit& edit : joinedFixes(findings, hasInput)) {
            if (hasInput && (edit.edit == EditKind::RepairWeights || edit.edit == EditKind::RepairMoments ||
                             edit.edit == EditKind::RebuildShards))
                edit.from = {inputNameFor(request.from, reply.repaired.inputs)};
            reply.repaired.edits.push_back(std::move(edit));
        }
        std::ranges::move(condensed(std::move(findings)), std::back_inserter(reply.fixed));
        layout = open(reply.repaired);
    };
    std::vector<Finding> damage = layout->findings;
    proposeFixes(damage, *layout, {});
    if (!layout->edits) {
        // A record that fails its CRC may hold wrong values that look healthy.
        NonFiniteScreen unused(*layout);
        std::vector<Finding> corrupt = checkChecksums(*layout, unused, task).findings;
        if (corrupt.empty())
            reply.remaining = filesOfOtherSaves(*layout, task);
        std::ranges::move(corrupt, std::back_inserter(damage));
    }
    apply(std::move(damage));
    if (!reply.remaining.empty())
        return reply;
    const std::size_t before = reply.repaired.edits.size();
    const Examination examination = examine(*layout, nullptr, task);
    apply(diagnose(*layout, examination, layersOf(examination), task));
    if (reply.repaired.edits.size() > before)
        appendErrors(reply.remaining, examineEditedTensors(*layout, hasInput, task));
    reply.remaining = condensed(std::move(reply.remaining));
    return reply;
}

} // namespace shardscope
