#pragma once

#include "engine/messages/run_config.h"
#include "engine/training/collectives/communicator.h"

namespace shardscope::training {

/// This process's place in a run: its rank, its device and its share of the cores. A process makes one, first of all.
class Cluster {
public:
    /// Uses `device`, `backend` and `cudaAware`.
    explicit Cluster(const RunConfig& config);
    /// Joins ranks that something else has connected, and leaves the process as it is.
    Cluster(std::shared_ptr<Transport> transport, at::Device device);
    /// Waits for the other ranks, unless an exception is on its way: then they may never come.
    ~Cluster();
    Cluster(const Cluster&) = delete;
    Cluster& operator=(const Cluster&) = delete;

    const Communicator& world() const { return *m_world; }
    at::Device device() const { return m_device; }

private:
    at::Device m_device = at::kCPU;
    std::optional<Communicator> m_world;
    bool m_startedMpi = false;
};

} // namespace shardscope::training
