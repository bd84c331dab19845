#pragma once

// A conversion that copies of this program write together, under mpirun or srun. They talk only through files beside
// the destination. The process that starts them alone publishes.

#include "engine/conversion/execute.h"
#include "engine/messages/jobs.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/service/context.h"

namespace shardscope {

/// All that a plan is made from.
struct Recipe {
    Conversion conversion;
    /// Replicas that differ, and whose mean is written.
    std::vector<Finding> means;
    SHARDSCOPE_FIELDS(conversion, means)
};

std::shared_ptr<const Plan> planOf(const Recipe& recipe, const std::shared_ptr<const Layout>& source);

class DistributedWriter {
public:
    /// Refuses options that cannot work, and a launcher that is missing.
    explicit DistributedWriter(const WriteOptions& write);

    int ranks() const { return m_ranks; }
    /// Whether this process is all of it, and needs only execute().
    bool alone() const { return m_ranks == 1 && m_hosts.empty() && m_srun.empty(); }
    /// As execute(), with the same bytes.
    void write(const Plan& plan, const Recipe& recipe, const fs::path& destination, Task& task) const;

private:
    ProcessOptions launchIn(const fs::path& folder) const;

    int m_ranks = 1;
    std::vector<HostSlots> m_hosts;
    std::vector<std::string> m_srun;
    WriteOptions m_options;
};

/// One rank: `shardscope write-rank FOLDER`.
void writeAsRank(const fs::path& folder);

} // namespace shardscope
