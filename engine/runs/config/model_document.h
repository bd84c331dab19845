#pragma once

#include "engine/support/file.h"
#include "engine/support/json.h"

namespace shardscope {

/// Reads the folder's config.json and applies `overrides`. Where transformers knows two spellings of a setting, the
/// folder's is resolved as transformers does it, and an override wins in either spelling.
Json readModelDocument(const fs::path& folder, const Json& overrides);

} // namespace shardscope
