#pragma once

#include "engine/support/arithmetic.h"
#include "engine/support/fields.h"

namespace shardscope {

/// In rising order. A checkpoint with an Error is not whole, or not healthy.
SHARDSCOPE_ENUM(Severity, Note, Warning, Error);

/// Something that a reader, `verify` or `doctor` found.
struct Finding {
    Severity severity = Severity::Error;
    /// A stable name for scripts, such as "missing_shard".
    std::string code;
    /// What was found, with the evidence.
    std::string message;
    /// What to do about it.
    std::string advice;
    /// As in File::name; empty if no one file is at fault.
    std::string file;
    std::optional<int> rank;
    /// The tensors that are lost or affected.
    std::vector<std::string> tensors;
    std::string role;
    /// The offending elements of the first tensor, flattened.
    std::optional<Index> elementBegin;
    std::optional<Index> elementEnd;
    /// A finding about a run's config names its key here, as in "optimizer.params.lr".
    std::string key;
    SHARDSCOPE_FIELDS(severity, code, message, advice, file, rank, tensors, role, elementBegin, elementEnd, key)
};

} // namespace shardscope
