#pragma once

#include "engine/support/arithmetic.h"

#include <optional>

namespace shardscope {

/// A run of bytes that holds tensor data: a torch storage or a safetensors entry.
struct Record {
    Index offset = 0;
    Index bytes = 0;
    std::optional<std::uint32_t> crc;
    /// This explains bytes that belong to no tensor. Header records are checksummed parts of the container. A duplicate
    /// repeats values that the layout takes from another record.
    enum class Slack : std::uint8_t { Unused, Padding, Header, Duplicate } slack = Slack::Unused;
};

} // namespace shardscope
