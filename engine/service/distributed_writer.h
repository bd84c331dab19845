#pragma once

// Copies of this program write a conversion together, under mpirun or srun. They talk only through files beside the
// destination. Only the process that starts them publishes.

#include "engine/conversion/execute.h"
#include "engine/messages/jobs.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/service/context.h"

namespace shardscope {

/// All that a plan is made from.
struct PlanInputs {
    Conversion conversion;
    /// These replicas differ, and their mean is written.
    std::vector<Finding> means;
    SHARDSCOPE_FIELDS(conversion, means)
};

/// `stored` is the source before its edits.
std::shared_ptr<const Plan> planOf(const PlanInputs& recipe, const std::shared_ptr<const Layout>& stored,
                                   Context& context);

class DistributedWriter {
public:
    /// Refuses options that cannot work, and a launcher that is missing.
    explicit DistributedWriter(const WriteOptions& write);

    int ranks() const { return m_ranks; }
    /// A process that writes alone needs only execute().
    bool alone() const { return m_ranks == 1 && m_hosts.empty() && m_srun.empty(); }
    /// Writes the same bytes as execute().
    void write(const Plan& plan, const PlanInputs& recipe, const Location& destination, Task& task) const;

private:
    ProcessOptions launchIn(const Location& notes, const fs::path& folder) const;

    int m_ranks = 1;
    std::vector<HostSlots> m_hosts;
    std::vector<std::string> m_srun;
    WriteOptions m_options;
};

/// Carries out `shardscope write-rank FOLDER`.
void writeAsRank(const Location& folder);

} // namespace shardscope
