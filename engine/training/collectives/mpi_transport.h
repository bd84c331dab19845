#pragma once

#include "engine/training/collectives/transport.h"

namespace shardscope::training {

struct MpiWorld {
    std::shared_ptr<Transport> transport;
    /// The local rank counts among the ranks of this host.
    int localRank = 0;
    int localRanks = 1;
};

/// Call this once per process. Without a launcher the world is this one rank.
MpiWorld startMpi();
/// Tells whether MPI is known not to take pointers to GPU memory. Only Open MPI says so.
bool mpiLacksCudaSupport();
/// Waits for every rank to do the same.
void finishMpi();
/// Ends every rank.
[[noreturn]] void abortMpi(int status);

} // namespace shardscope::training
