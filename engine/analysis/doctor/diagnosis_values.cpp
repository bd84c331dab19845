#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/quantity.h"
#include "engine/analysis/verify/non_finite.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope {
namespace {

class TensorRules {
public:
    TensorRules(const Layout& layout, const Evidence& evidence, std::vector<Finding>& findings)
        : m_layout(layout), m_evidence(evidence), m_tensor(*evidence.tensor), m_findings(findings) {}

    void nonFinite(const Content& content) const {
        const kernels::Tally* tally = m_evidence.tallyOf(&content);
        if (tally && tally->nonFinite() > 0)
            m_findings.push_back(nonFiniteFinding(m_layout, m_tensor, content, m_evidence.replica, *tally));
    }

    void negativeVariance() const {
        if (const Symptom& found = m_evidence.negativeVariance; found.count > 0)
            report({.code = "negative_variance",
                    .message = fmt::format("{} has {} below zero, down to {:.4g} at {}", m_tensor.name,
                                           counted(found.count, "variance"), found.first, indexOf(found.at)),
                    .advice = "No optimizer writes these, and their square root is NaN. Run `shardscope verify "
                              "--deep`, check any conversion for "
                              "swapped moments, and resume from an earlier checkpoint."},
                   role::expAvgSq, found);
    }

    void explodingUpdate() const {
        const Symptom& found = m_evidence.explodingUpdate;
        if (found.count == 0)
            return;
        const UpdateLimit& limit = m_evidence.limit;
        std::string message = fmt::format(
            "{} has {} too small for their momentum: at {}, exp_avg {:.4g} and exp_avg_sq {:.4g} give an update of "
            "{:.4g} times the learning rate",
            m_tensor.name, counted(found.count, "variance"), indexOf(found.at), found.first, found.second, found.size);
        if (limit.reachable > 0)
            message += fmt::format(", where Adam with these betas stays below {:.3g}", limit.reachable);
        // With a frozen variance a large update may still be corrected by error feedback, unless only eps bounds it.
        constexpr double beyondRepair = 1e5;
        const bool certain =
            limit.reachable > 0 || found.size > beyondRepair || std::sqrt(found.second) <= epsOf(m_layout, m_tensor);
        report({.severity = certain ? Severity::Error : Severity::Warning,
                .code = "update_explodes",
                .message = message,
                .advice = "Under a 1-bit optimizer, mask these elements with exp_avg_mask or freeze later. Otherwise "
                          "the variance was reset or "
                          "misplaced: resume from an earlier checkpoint, or from the source of the conversion."},
               role::expAvgSq, found);
    }

    void staleWeights() const {
        const Symptom& found = m_evidence.staleWeights;
        if (found.count == 0)
            return;
        const bool far = m_evidence.farFromMaster > 0;
        report({.severity = far ? Severity::Error : Severity::Warning,
                .code = "master_mismatch",
                .message = fmt::format(
                    "{} has {} not rounding to the {} weights{}: at {} the master is {:.8g} and the weight {:.8g}",
                    m_tensor.name, counted(found.count, "master"), nameOf(m_tensor.find(role::weight)->dtype),
                    far ? "" : ", but to a neighbour", indexOf(found.at), found.first, found.second),
                .advice = far ? "One of the two was changed alone, or comes from another step. The next update "
                                "replaces the weights by the masters, "
                                "which `shardscope merge` exports too: find out which are right before you resume."
                              : "Nothing, if the optimizer rounds stochastically."},
               role::master, found);
    }

    void idleRows() const {
        const Range rows = m_evidence.firstIdleRows;
        if (m_evidence.idleRows == 0 || m_evidence.idleRows == m_tensor.shape.front() || m_evidence.replica > 0)
            return;
        const Index length = elementsOf(m_tensor.shape) / m_tensor.shape.front();
        report({.severity = Severity::Warning,
                .code = "rows_without_gradient",
                .message =
                    fmt::format("{} of the {} rows of {} never got a gradient (their variance is zero), first {}",
                                formatCount(m_evidence.idleRows), formatCount(m_tensor.shape.front()), m_tensor.name,
                                rows.size() == 1 ? fmt::format("row {}", rows.begin)
                                                 : fmt::format("rows {} to {}", rows.begin, rows.end - 1)),
                .advice = "Usual for unseen tokens and unused positions, which stay untrained; elsewhere look for dead "
                          "units. A 1-bit optimizer must "
                          "mask these rows."},
               *m_tensor.find(role::expAvgSq), {rows.begin * length, rows.end * length}, rows.begin * length);
    }

private:
    std::string indexOf(Index element) const { return formatShape(unflatten(element, m_tensor.shape)); }

    void report(Finding finding, const Content& content, Range elements, Index at) const {
        locate(finding, m_layout, m_tensor, content, elements, at, m_evidence.replica);
        m_findings.push_back(std::move(finding));
    }
    void report(Finding finding, std::string_view role, const Symptom& symptom) const {
        report(std::move(finding), *m_tensor.find(role), symptom.range, symptom.at);
    }

    const Layout& m_layout;
    const Evidence& m_evidence;
    const Tensor& m_tensor;
    std::vector<Finding>& m_findings;
};

} // namespace

std::vector<Finding> diagnoseValues(const Layout& layout, const Examination& examination) {
    std::vector<Finding> findings;
    // Only the first few findings of a kind are shown in full, so the worst come first.
    const auto forEachTensor = [&](const auto& rule, Symptom Evidence::* symptom = nullptr) {
        std::vector<const Evidence*> tensors;
        for (const Evidence& evidence : examination.tensors)
            tensors.push_back(&evidence);
        if (symptom)
            std::ranges::stable_sort(tensors, std::greater(),
                                     [=](const Evidence* each) { return (each->*symptom).size; });
        for (const Evidence* evidence : tensors)
            std::invoke(rule, TensorRules(layout, *evidence, findings));
    };
    for (const Evidence& evidence : examination.tensors)
        for (const Content& content : evidence.tensor->contents)
            TensorRules(layout, evidence, findings).nonFinite(content);
    forEachTensor(&TensorRules::negativeVariance, &Evidence::negativeVariance);
    forEachTensor(&TensorRules::explodingUpdate, &Evidence::explodingUpdate);
    forEachTensor(&TensorRules::staleWeights, &Evidence::staleWeights);
    forEachTensor(&TensorRules::idleRows);
    return findings;
}

} // namespace shardscope
