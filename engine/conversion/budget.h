#pragma once

#include "engine/conversion/plan.h"
#include "engine/messages/checkpoint.h"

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

} // namespace shardscope
