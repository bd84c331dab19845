#pragma once

// Each communication library implements Transport. Everything else uses Communicator.

#include "engine/support/arithmetic.h"
#include "engine/training/collectives/collective_kind.h"

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace shardscope::training {

/// MPI counts in `int`, so callers cut larger buffers where they can. NCCL has no such limit.
inline constexpr Index maxCollectiveElements = (Index{1} << 31) - 1;

inline constexpr std::string_view unevenCalls =
    "the ranks ask for different collectives. Each must make the same calls of the engine, and at ZeRO stage 3 must "
    "call the same blocks in the same order";

/// Tensors are flat and contiguous, on the training device or on the CPU. Reductions are sums.
struct Collective {
    using Kind = CollectiveKind;
    Kind kind = Kind::AllReduce;
    at::Tensor buffer;
    /// Each rank's part has this many elements. The parts lie end to end, and may be unequal or empty.
    std::vector<Index> counts;
    at::Tensor output;
    std::vector<Index> outputCounts;
    /// The label tells apart collectives of one size that must not be mistaken for each other.
    int label = 0;
};

/// A collective under way. It keeps its tensors alive.
class Transfer {
public:
    virtual ~Transfer() = default;
    /// Later work sees the result. Returns the seconds of this call that went on waiting for a slower rank.
    virtual double wait() = 0;
};

/// A group of ranks. All of them start the same collectives in the same order.
class Transport {
public:
    virtual ~Transport() = default;
    virtual int rank() const = 0;
    virtual int size() const = 0;
    /// With `overlap` the caller computes before it waits. Groups of one rank never get here.
    virtual std::unique_ptr<Transfer> start(Collective collective, bool overlap) = 0;
    /// Collectives may run on a device after wait() has returned. This throws if one has failed, and otherwise returns
    /// the seconds for which they have held the device up since the last call.
    virtual double settle() { return 0; }
    /// Groups the ranks that give the same color, in their order here.
    virtual std::shared_ptr<Transport> split(int color) = 0;
};

} // namespace shardscope::training
