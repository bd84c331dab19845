#pragma once

#include "engine/support/fields.h"

namespace shardscope {

/// What is empty is left to the cluster's defaults.
struct SlurmOptions {
    std::string partition;
    int nodes = 1;
    /// Each node has this many GPUs, and 0 trains on CPUs.
    int gpus = 0;
    /// The time is written as sbatch takes it: minutes, "4:00:00" or "2-12".
    std::string time;
    std::string account;
    /// Each task has this many cores, or for 0 four for each of its GPUs, and at least one.
    int cpus = 0;
    SHARDSCOPE_FIELDS(partition, nodes, gpus, time, account, cpus)
};

} // namespace shardscope
