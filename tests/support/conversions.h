#pragma once

#include "tests/support/testing.h"

#include <map>

namespace shardscope::testing {

/// A file's bytes, or those of all in a folder by their relative paths.
using Contents = std::map<fs::path, std::string>;
Contents contentsOf(const fs::path& path);

/// Split rules for the checkpoint below: rows and columns in turn.
inline constexpr auto largeCheckpointRules = R"({"rules": [{"pattern": ".*[02468]\\.weight", "split": 0},
                                                           {"pattern": ".*[13579]\\.weight", "split": 1}]})";
/// ZeRO-2 on 3 ranks, with 14 MB of values that all differ: its records span many chunks, pages and audit cells.
fs::path writeLargeCheckpoint(const fs::path& folder);

} // namespace shardscope::testing
