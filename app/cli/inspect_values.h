#pragma once

#include "app/cli/command.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::cli {

struct ValueOptions {
    bool statistics = false;
    bool perRank = false;
    bool histogram = false;
    std::optional<int> bins;
    std::vector<std::string> tensors;
    std::vector<std::string> roles;
    std::string slice;
    std::optional<Index> replica;

    /// Returns `options`, followed by those that point into this object.
    std::vector<Option> after(std::vector<Option> options);
    bool given() const;
    /// Prints statistics, or a slice of one tensor, and returns the exit status.
    int print(const CheckpointRef& checkpoint, bool json) const;
};

} // namespace shardscope::cli
