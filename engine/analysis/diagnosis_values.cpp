#include "engine/analysis/diagnosis.h"
#include "engine/analysis/owners.h"
#include "engine/analysis/signal.h"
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
        if (!tally || tally->nonFinite() == 0)
            return;
        const bool mayBeMask =
            m_tensor.kind == TensorKind::Buffer ||
            (m_tensor.contents.size() == 1 && lowerCase(m_tensor.name).find("mask") != std::string::npos);
        const bool intended = mayBeMask && tally->nans == 0;
        report({.severity = intended ? Severity::Note : Severity::Error,
                .code = "non_finite",
                .message = fmt::format("{} ({}) has {} NaN and {} Inf among {}, the first at {}", m_tensor.name,
                                       content.role, formatCount(tally->nans), formatCount(tally->infinities),
                                       counted(tally->count, "value"), indexOf(tally->firstNonFinite)),
                .advice = intended
                              ? "Nothing, if it is a mask or a running extreme."
                              : "Resume from an earlier checkpoint: the next step would spread these to every weight."},
               content, {tally->firstNonFinite, tally->lastNonFinite + 1}, tally->firstNonFinite);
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
                          "the variance was lost or "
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
    const auto forEachTensor = [&](const auto& rule) {
        for (const Evidence& evidence : examination.tensors)
            std::invoke(rule, TensorRules(layout, evidence, findings));
    };
    for (const Evidence& evidence : examination.tensors)
        for (const Content& content : evidence.tensor->contents)
            TensorRules(layout, evidence, findings).nonFinite(content);
    forEachTensor(&TensorRules::negativeVariance);
    forEachTensor(&TensorRules::explodingUpdate);
    forEachTensor(&TensorRules::staleWeights);
    forEachTensor(&TensorRules::idleRows);
    return findings;
}

} // namespace shardscope
