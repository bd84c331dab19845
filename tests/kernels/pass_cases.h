#pragma once

// The inputs for every pass of kernels/optimizer.h lie in one block of memory that can be copied to any device.

#include "kernels/optimizer.h"

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace shardscope::testing {

struct PassCase {
    std::int64_t count = 0;
    /// This counts the elements past a 64-byte boundary.
    int misalignment = 0;
    kernels::FloatType type = kernels::FloatType::F32;
    bool nonFinite = false;
};

std::vector<PassCase> passCases(const std::vector<std::int64_t>& counts);

/// A runner calls `passOn(address of the block)` on a copy of `block` wherever it likes, and puts the result back.
using PassRunner =
    std::function<void(std::vector<std::byte>& block, const std::function<kernels::Pass(std::byte*)>& passOn)>;

/// The text says how the runner's results differ from the scalar reference's in any pass, and is empty if they agree.
/// Every byte of the block is compared, so a write past either end of a buffer counts.
std::string differenceFromScalar(const PassCase& test, const PassRunner& runner);

} // namespace shardscope::testing
