#pragma once

// In torch_dist, most sharding types of the distributed optimizer save each model-parallel rank's buffers without
// names.

#include "engine/formats/dcp/entries.h"
#include "engine/formats/megatron/common_state.h"
#include "engine/formats/megatron/flat_state.h"

namespace shardscope::megatron {

/// Megatron saves each object in a list.
py::Value objectIn(const dcp::Entry& entry);
/// Explains the entry's bytes that belong to no tensor.
void markRecordsOf(LayoutBuilder& builder, const dcp::Entry& entry, Record::Slack slack);

class NamelessState {
public:
    explicit NamelessState(LayoutBuilder& builder) : m_builder(builder) {}

    /// Returns false for an entry that is not the distributed optimizer's. The entry must outlive this.
    bool take(const dcp::Entry& entry);

    /// These count the ranks that saved buffers, for the experts and for the rest.
    Index ranks(bool ofExperts) const;
    /// Gives each optimizer's state dict, without the buffers.
    py::List optimizers() const;
    /// Gives the state to the builder's tensors, or reports why it cannot. Also finds out the run's layers.
    void attach(Details& details);

private:
    using Bucket = std::map<std::string, const dcp::Entry*>;
    struct SavedRank {
        /// The buckets are listed by the number of their buffer and then by their own.
        std::map<int, std::map<int, Bucket>> buffers;
        const dcp::Entry* gathered = nullptr;
    };
    struct Optimizer {
        py::Value stateDict = py::makeDict();
        std::map<int, SavedRank> ranks;
    };
    using BuffersByRank = std::map<int, std::vector<FlatBuffer>>;

    bool isOfExperts(int number) const;
    FlatBuffer bufferOf(const std::map<int, Bucket>& buckets) const;
    BuffersByRank buffers(bool ofExperts) const;
    void attachAs(const LayerImpl& impl, const Degrees& degrees, const BuffersByRank& dense,
                  const BuffersByRank& experts);

    LayoutBuilder& m_builder;
    std::map<int, Optimizer> m_optimizers;
};

} // namespace shardscope::megatron
