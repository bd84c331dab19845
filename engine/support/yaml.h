#pragma once

#include "engine/support/json.h"

namespace shardscope {

/// Reads the settings that trainers save as YAML. Tags are ignored, and errors start with `origin`.
Json parseYaml(const std::string& text, std::string_view origin);

} // namespace shardscope
