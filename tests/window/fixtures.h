#pragma once

#include "tests/support/testing.h"

namespace shardscope::testing {

/// Where a value lies, found by searching the files for its bytes and so without trusting a reader.
struct Spot {
    fs::path file;
    Index offset = 0;
    float value = 0;
};

/// The first float32 tensor data of that name in a safetensors file.
std::string storedBytes(const fs::path& safetensors, const std::string& tensor);
/// `checkpoint` is the case's, or a copy of it. Throws unless the expected value occurs exactly once.
Spot findValue(const fs::path& checkpoint, std::string_view caseName, const std::string& tensor, Index element);
void overwrite(const Spot& spot, float value);
/// One float32 tensor "w" of zeros, which take no room on disk. Returns the offset of its data.
Index writeZeros(const fs::path& safetensors, const std::vector<Index>& shape);

} // namespace shardscope::testing
