#include "views/common/selection.h"

#include <algorithm>
#include <numeric>

namespace shardscope {

const InspectReply& Selection::summary() const {
    static const InspectReply blank;
    return m_summary ? *m_summary : blank;
}

void Selection::setCheckpoint(CheckpointRef checkpoint, std::shared_ptr<const InspectReply> summary,
                              std::shared_ptr<const CatalogReply> catalog) {
    if (!summary || (m_rank && *m_rank >= summary->topology.ranks()))
        m_rank.reset();
    if (checkpoint.path != m_checkpoint.path)
        m_element.reset();
    m_checkpoint = std::move(checkpoint);
    m_summary = std::move(summary);
    m_catalog = std::move(catalog);
    m_findings = m_summary ? m_summary->findings : std::vector<Finding>();
    m_deepChecked = false;
    findTensor();
    if (!m_tensorNumber) {
        const auto& shapes = m_catalog->shapes;
        const auto largest = std::ranges::max_element(shapes, {}, [](const std::vector<Index>& shape) {
            return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
        });
        m_tensor = shapes.empty() ? std::string() : m_catalog->names[largest - shapes.begin()];
        m_element.reset();
        findTensor();
    }
    announce(Checkpoint | Tensor | Rank | Element | Findings);
}

void Selection::findTensor() {
    const std::vector<std::string>& names = m_catalog->names;
    const auto found = std::ranges::find(names, m_tensor);
    m_tensorNumber = found == names.end() ? std::nullopt : std::optional<int>(found - names.begin());
}

void Selection::setFindings(std::vector<Finding> findings, bool deep) {
    for (const Finding& first : summary().findings)
        if (first.severity == Severity::Warning && std::ranges::count(findings, first.code, &Finding::code) == 0)
            findings.push_back(first);
    m_findings = std::move(findings);
    m_deepChecked = deep;
    announce(Findings);
}

void Selection::setRun(std::string folder) {
    if (std::exchange(m_run, folder) == folder)
        return;
    m_comparedRuns.clear();
    m_step.reset();
    m_lead.reset();
    announce(Changes(Run) | ComparedRuns | Step | Leads);
}

void Selection::setLead(std::optional<Lead> lead) {
    m_lead = std::move(lead);
    announce(Leads);
}

void Selection::setTensor(std::string name) {
    if (name != m_tensor)
        setElement(std::move(name), m_role, {});
}

void Selection::setElement(std::string tensor, std::string role, std::optional<Index> element) {
    m_element = element;
    const Changes changes = assign(m_tensor, std::move(tensor), Tensor) | assign(m_role, std::move(role), Role);
    if (changes & Tensor)
        findTensor();
    announce(changes | Element);
}

void Selection::announce(Changes changes) {
    if (changes)
        emit changed(changes);
}

} // namespace shardscope
