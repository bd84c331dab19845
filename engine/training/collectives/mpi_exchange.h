#pragma once

#include "engine/training/collectives/transport.h"

#include <mpi.h>

namespace shardscope::training {

void checkMpi(int status);

/// Blocks until this rank has its result. The tensors are on the host, unless the MPI can read a GPU's memory.
void exchange(MPI_Comm group, const Collective& collective);

} // namespace shardscope::training
