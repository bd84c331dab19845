#pragma once

#include "engine/support/json.h"

namespace shardscope {

/// The config's text with one key, such as "optimizer.params.lr", set to `value`, or removed if that is null. All else
/// stays as it was typed, comments included. Refuses text that is no JSON object.
std::string withConfigValue(std::string text, std::string_view path, const Json& value);

/// Null if the key is absent.
const Json& configValue(const Json& config, std::string_view path);

} // namespace shardscope
