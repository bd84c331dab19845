#pragma once

#include "engine/support/json.h"

namespace shardscope {

/// Sets one key, such as "optimizer.params.lr", in a config's text, or removes it if `value` is null. All else stays as
/// it was typed, comments included. Refuses text that is no JSON object.
std::string withConfigValue(std::string text, std::string_view path, const Json& value);

/// Returns null if the key is absent.
const Json& configValue(const Json& config, std::string_view path);

} // namespace shardscope
