#pragma once

// These requests give a program on the same machine a tensor's bytes, which JSON would carry far too slowly.

#include "engine/messages/checkpoint.h"

namespace shardscope {

struct ReadReply {
    /// It changes whenever a file of the checkpoint does, so that a client can tell that its reads belong together.
    std::string stamp;
    SHARDSCOPE_FIELDS(stamp)
};

struct ReadRequest {
    static constexpr std::string_view operation = "read";
    using Reply = ReadReply;
    CheckpointRef checkpoint;
    std::string tensor;
    /// An empty name selects the most exact weights.
    std::string signal;
    /// The offset and the size give a box. The elements from `begin` to `end` of it are read, in row-major order.
    std::vector<Index> offset;
    std::vector<Index> size;
    Index begin = 0;
    Index end = 0;
    std::string dtype;
    /// The bytes go to this position of a file without a name, such as a memfd, that `serve` has inherited.
    int descriptor = -1;
    Index position = 0;
    SHARDSCOPE_FIELDS(checkpoint, tensor, signal, offset, size, begin, end, dtype, descriptor, position)
};

inline constexpr Index maxReadBytes = Index{64} << 20;

struct CheckWeightsReply {
    /// These errors would stop a merge, such as replicas that differ.
    std::vector<Finding> findings;
    /// A merge would drop these weights.
    std::vector<std::string> losses;
    SHARDSCOPE_FIELDS(findings, losses)
};

/// Makes the checks that `merge` makes of the weights, including their CRCs, and writes nothing.
struct CheckWeightsRequest {
    static constexpr std::string_view operation = "check_weights";
    using Reply = CheckWeightsReply;
    CheckpointRef checkpoint;
    SHARDSCOPE_FIELDS(checkpoint)
};

} // namespace shardscope
