#pragma once

// The buffer and peer arithmetic of collectives on a GPU, apart from CUDA so that tests need none. All in elements.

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
    /// Where `sendbuff` and `recvbuff` start in the buffer. Recv writes to the output instead.
    Index from = 0;
    Index to = 0;
    /// Or the root.
    int peer = 0;
};

/// For one group call. NCCL scatters and gathers only equal parts, so unequal ones take a call each.
std::vector<NcclCall> ncclCallsOf(const CollectiveShape& shape);

/// What has to be copied for a collective to run on the host.
struct HostCopies {
    /// Of the buffer, beforehand.
    Range out;
    /// Afterwards: of the output in an all-to-all, and otherwise of the buffer.
    Range back;
};

HostCopies hostCopiesOf(const CollectiveShape& shape);

} // namespace shardscope::training
