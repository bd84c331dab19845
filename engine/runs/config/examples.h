#pragma once

// The example configs and their text are compiled into the program.

#include "engine/messages/runs.h"

namespace shardscope {

/// Writes them into `folder`, where they differ from what is there.
void unpackExamples(const fs::path& folder);

/// The presets have absolute paths into `folder`, so that they can be saved anywhere.
std::vector<ConfigText> examplePresets(const fs::path& folder);

/// Rewrites a config's relative paths, so that they name from `to` what they named from `from`.
std::string moveConfigText(std::string text, const fs::path& from, const fs::path& to);

} // namespace shardscope
