#pragma once

// The buffer and peer arithmetic of GPU collectives needs no CUDA, so that tests need none. It counts in elements.

#include "engine/shapes/region.h"
#include "engine/training/collectives/collective_kind.h"

#include <span>
#include <vector>

namespace shardscope::training {

/// A Collective without its tensors, as one rank sees it.
struct CollectiveShape {
    CollectiveKind kind = CollectiveKind::AllReduce;
    int rank = 0;
    Index elements = 0;
    std::span<const Index> counts;
    std::span<const Index> outputCounts;
};

/// The arguments of the NCCL function of that name.
struct NcclCall {
    enum class Function : std::uint8_t { AllReduce, ReduceScatter, AllGather, Reduce, Broadcast, Send, Recv };
    Function function = Function::AllReduce;
    Index count = 0;
    /// `sendbuff` and `recvbuff` start at these offsets in the buffer. Recv writes to the output instead.
    Index from = 0;
    Index to = 0;
    /// For a collective with a root, this is the root.
    int peer = 0;
};

/// Lists the calls of one NCCL group. NCCL scatters and gathers only equal parts, so unequal ones take a call each.
std::vector<NcclCall> ncclCallsOf(const CollectiveShape& shape);

/// What has to be copied for a collective to run on the host.
struct HostCopies {
    /// This range of the buffer is copied to the host beforehand.
    Range out;
    /// This range is copied back afterwards: to the output in an all-to-all, and otherwise to the buffer.
    Range back;
};

HostCopies hostCopiesOf(const CollectiveShape& shape);

} // namespace shardscope::training
