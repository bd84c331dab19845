#pragma once

// These requests make lists of edits, and write nothing.

#include "engine/messages/checkpoint.h"

namespace shardscope {

/// The reply is the last of the sources, with the average as its first edit.
struct AverageRequest {
    static constexpr std::string_view operation = "average";
    using Reply = CheckpointRef;
    /// The oldest comes first. A folder of several checkpoints stands for all of them if it is given alone.
    std::vector<std::string> paths;
    /// This says how to open the last one, and lists the edits that follow the average.
    CheckpointRef checkpoint;
    std::vector<double> weights;
    std::optional<double> ema;
    std::optional<Index> last;
    bool keepsOptimizer = false;
    SHARDSCOPE_FIELDS(paths, checkpoint, weights, ema, last, keepsOptimizer)
};

struct ParsedEdits {
    std::vector<Edit> edits;
    SHARDSCOPE_FIELDS(edits)
};

/// Reads an edits file, and unlike a request refuses the keys that it does not know.
struct ParseEditsRequest {
    static constexpr std::string_view operation = "parse_edits";
    using Reply = ParsedEdits;
    Attachment list;
    SHARDSCOPE_FIELDS(list)
};

} // namespace shardscope
