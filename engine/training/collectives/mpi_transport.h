#pragma once

#include "engine/training/collectives/transport.h"

namespace shardscope::training {

struct MpiWorld {
    std::shared_ptr<Transport> transport;
    /// Among the ranks of this host.
    int localRank = 0;
    int localRanks = 1;
};

/// Once per process. Without a launcher the world is this one rank.
MpiWorld startMpi();
/// Whether MPI is known not to take pointers to GPU memory. Only Open MPI tells.
bool mpiLacksCudaSupport();
/// Waits for every rank to do the same.
void finishMpi();
/// Ends every rank.
[[noreturn]] void abortMpi(int status);

} // namespace shardscope::training
