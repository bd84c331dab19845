#pragma once

#include "engine/conversion/plan.h"
#include "engine/messages/checkpoint.h"
#include "engine/support/memory.h"

namespace shardscope {

/// How a conversion divides the memory for its buffers.
struct Budget {
    int workers = 1;
    Index chunkBytes = 0;
    /// These are 0 unless the source, or the destination, is in a distant store.
    Index prefetchBytes = 0;
    Index uploadBytes = 0;
    Index total = 0;
};

/// Refuses a budget that is too small, and says what would do.
Budget budgetOf(const Plan& plan, const Location& destination, const WriteOptions& options);

/// The user's limit is on the whole process, and execute() takes one on its buffers.
class ProcessBudget {
public:
    /// Make it before the source is opened.
    explicit ProcessBudget(const WriteOptions& options) : m_options(options), m_peakBefore(memoryUse().peak) {}

    /// Returns the options with what is left for buffers. Refuses a limit that is too low, and says what would do.
    WriteOptions forBuffers(const Plan& plan, const Location& destination);
    /// After that, this is the most that the process will hold.
    Index total() const { return m_total; }

private:
    WriteOptions m_options;
    Index m_peakBefore;
    Index m_total = 0;
};

} // namespace shardscope
