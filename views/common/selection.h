#pragma once

#include "engine/messages/maps.h"
#include "engine/messages/runs.h"

#include <QObject>

#include <memory>

namespace shardscope {

inline constexpr std::size_t mostComparedRuns = 7;

/// What all views look at, held by key. Views change it and follow it; they never talk to each other.
class Selection : public QObject {
    Q_OBJECT
public:
    enum Change {
        /// This is also set when the same checkpoint or run was read again.
        Checkpoint = 1,
        Run = 2,
        Tensor = 4,
        Role = 8,
        Rank = 16,
        Element = 32,
        Baseline = 64,
        Series = 128,
        Findings = 256,
        Runs = 512,
        ComparedRuns = 1024,
        Step = 2048,
        Leads = 4096,
        Everything = 8191,
    };
    Q_DECLARE_FLAGS(Changes, Change)

    struct PickedStep {
        Index step = 0;
        /// A click may have meant any step this near.
        Index reach = 0;
        bool operator==(const PickedStep&) const = default;
    };
    /// The trouble that has led the user to a checkpoint.
    struct Lead {
        std::string checkpoint;
        Index step = 0;
        std::string layer;
        /// This selects the layer's tensors in an edit.
        std::string pattern;
        std::optional<RunCheckpoint> before;
        bool resumes = false;
    };

    bool hasCheckpoint() const { return m_summary != nullptr; }
    const CheckpointRef& checkpoint() const { return m_checkpoint; }
    /// The summary has no list of tensors, and is blank without a checkpoint.
    const InspectReply& summary() const;
    /// The catalog lists the checkpoint's tensors, and is empty without one.
    const CatalogReply& catalog() const { return *m_catalog; }
    /// Returns the selected tensor's place in the catalog.
    std::optional<int> tensorNumber() const { return m_tensorNumber; }
    /// The findings come from the checkpoint's headers and a sample of its weights, or from a check of every byte once
    /// deepChecked() is true.
    const std::vector<Finding>& findings() const { return m_findings; }
    bool deepChecked() const { return m_deepChecked; }
    /// Returns the open folder of several checkpoints, if there is one.
    const std::string& series() const { return m_series; }
    /// Returns the open run's folder, if there is one. One of its checkpoints may be open beside it.
    const std::string& run() const { return m_run; }
    /// These runs are overlaid on the open one. They, the step and the lead go when another run is opened.
    const std::vector<std::string>& comparedRuns() const { return m_comparedRuns; }
    const std::optional<PickedStep>& step() const { return m_step; }
    const std::optional<Lead>& lead() const { return m_lead; }
    /// Returns the open folder of several runs, if there is one.
    const std::string& runs() const { return m_runs; }
    const std::string& tensor() const { return m_tensor; }
    /// This names a role or a derived quantity. It is empty for the weights.
    const std::string& role() const { return m_role; }
    std::optional<int> rank() const { return m_rank; }
    /// The element counts in the flattened tensor.
    std::optional<Index> element() const { return m_element; }
    /// Views compare with this checkpoint, unless its path is empty.
    const CheckpointRef& baseline() const { return m_baseline; }

    /// Views open a checkpoint through Workspace, which reads its summary first. The selected tensor stays if the
    /// checkpoint has it; otherwise the largest is selected.
    void setCheckpoint(CheckpointRef checkpoint, std::shared_ptr<const InspectReply> summary,
                       std::shared_ptr<const CatalogReply> catalog);
    void closeCheckpoint() { setCheckpoint({}, nullptr, std::make_shared<CatalogReply>()); }
    /// The warnings of the reader stay, for they depend on the path that the user gave.
    void setFindings(std::vector<Finding> findings, bool deep);
    void setSeries(std::string folder) { announce(assign(m_series, std::move(folder), Series)); }
    void setRun(std::string folder);
    void setRuns(std::string folder) { announce(assign(m_runs, std::move(folder), Runs)); }
    void setComparedRuns(std::vector<std::string> folders) {
        announce(assign(m_comparedRuns, std::move(folders), ComparedRuns));
    }
    void setStep(std::optional<PickedStep> step) { announce(assign(m_step, step, Step)); }
    void setLead(std::optional<Lead> lead);
    void setTensor(std::string name);
    void setRole(std::string role) { announce(assign(m_role, std::move(role), Role)); }
    void setRank(std::optional<int> rank) { announce(assign(m_rank, rank, Rank)); }
    void setElement(std::string tensor, std::string role, std::optional<Index> element);
    void setBaseline(CheckpointRef checkpoint) { announce(assign(m_baseline, std::move(checkpoint), Baseline)); }
    /// Makes views ask for everything again.
    void invalidate() { emit changed(Everything); }

signals:
    void changed(shardscope::Selection::Changes changes);

private:
    template <class T>
    static Changes assign(T& member, T value, Change change) {
        return std::exchange(member, value) == value ? Changes() : change;
    }
    void announce(Changes changes);
    void findTensor();

    CheckpointRef m_checkpoint;
    std::shared_ptr<const InspectReply> m_summary;
    std::shared_ptr<const CatalogReply> m_catalog = std::make_shared<CatalogReply>();
    std::optional<int> m_tensorNumber;
    std::vector<Finding> m_findings;
    bool m_deepChecked = false;
    std::string m_series;
    std::string m_run;
    std::string m_runs;
    std::vector<std::string> m_comparedRuns;
    std::optional<PickedStep> m_step;
    std::optional<Lead> m_lead;
    std::string m_tensor;
    std::string m_role;
    std::optional<int> m_rank;
    std::optional<Index> m_element;
    CheckpointRef m_baseline;
};

Q_DECLARE_OPERATORS_FOR_FLAGS(Selection::Changes)

} // namespace shardscope
