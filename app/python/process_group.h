#pragma once

#include "engine/training/collectives/transport.h"

namespace shardscope::training {

/// Runs the collectives over one of torch.distributed's groups, which is known by its name.
std::shared_ptr<Transport> connectProcessGroup(const std::string& name, at::Device device);

/// Under mpirun, this gives every rank what `address` returns on rank 0, and then ends MPI.
std::string shareAddress(const std::function<std::string(bool onOneHost)>& address);

} // namespace shardscope::training
