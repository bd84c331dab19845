#include "views/common/selection.h"

namespace shardscope {
namespace {

template <class T>
Selection::Changes assign(T& member, T value, Selection::Change change) {
    if (member == value)
        return {};
    member = std::move(value);
    return change;
}

} // namespace

void Selection::setCheckpoint(CheckpointRef checkpoint, std::shared_ptr<const InspectReply> summary) {
    if (!summary || (m_rank && *m_rank >= summary->topology.ranks()))
        m_rank.reset();
    if (checkpoint.path != m_checkpoint.path)
        m_element.reset();
    m_checkpoint = std::move(checkpoint);
    m_summary = std::move(summary);
    announce(Checkpoint | Tensor | Rank | Element);
}

void Selection::setRun(std::string folder) {
    announce(assign(m_run, std::move(folder), Run));
}

void Selection::setTensor(std::string name) {
    if (name != m_tensor)
        setElement(std::move(name), m_role, {});
}

void Selection::setRole(std::string role) {
    announce(assign(m_role, std::move(role), Role));
}

void Selection::setRank(std::optional<int> rank) {
    announce(assign(m_rank, rank, Rank));
}

void Selection::setElement(std::string tensor, std::string role, std::optional<Index> element) {
    m_element = element;
    announce(assign(m_tensor, std::move(tensor), Tensor) | assign(m_role, std::move(role), Role) | Element);
}

void Selection::setBaseline(CheckpointRef checkpoint) {
    announce(assign(m_baseline, std::move(checkpoint), Baseline));
}

void Selection::setStep(std::optional<Index> step) {
    announce(assign(m_step, step, Step));
}

void Selection::announce(Changes changes) {
    if (changes)
        emit changed(changes);
}

} // namespace shardscope
