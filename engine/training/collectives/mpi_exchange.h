#pragma once

// How the bytes of each collective travel over MPI.

#include "engine/training/collectives/transport.h"

#include <mpi.h>

namespace shardscope::training {

/// Throws unless it is MPI_SUCCESS.
void checkMpi(int status);

/// Blocks until this rank has its result. The tensors are on the host, unless the MPI can read a GPU's memory.
void exchange(MPI_Comm group, const Collective& collective);

} // namespace shardscope::training
