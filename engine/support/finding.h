#pragma once

#include "engine/support/arithmetic.h"
#include "engine/support/fields.h"

namespace shardscope {

/// Severities are in rising order. A checkpoint with an Error is not whole, or not healthy.
SHARDSCOPE_ENUM(Severity, Note, Warning, Error);

/// Something that a reader, `verify` or `doctor` found.
struct Finding {
    Severity severity = Severity::Error;
    /// The code is a stable name for scripts, such as "missing_shard".
    std::string code;
    /// The message says what was found, with the evidence.
    std::string message;
    std::string advice;
    /// The file is named as in File::name. It is empty if no one file is at fault.
    std::string file;
    std::optional<int> rank;
    /// These tensors are unreadable or otherwise affected.
    std::vector<std::string> tensors;
    std::string role;
    /// The range gives the offending elements of the first tensor, flattened.
    std::optional<Index> elementBegin;
    std::optional<Index> elementEnd;
    /// A finding about a run's config names its key here, as in "optimizer.params.lr".
    std::string key;
    /// These edits are a safe fix, in the form of an edits file's entries.
    Json::Array fix;
    SHARDSCOPE_FIELDS(severity, code, message, advice, file, rank, tensors, role, elementBegin, elementEnd, key, fix)
};

} // namespace shardscope
