#pragma once

// A pretrained model's config.json as JSON, before it has any meaning.

#include "engine/support/file.h"
#include "engine/support/json.h"

namespace shardscope {

/// The folder's config.json with `overrides` applied. Where transformers knows two spellings of a setting, the folder's
/// is resolved as transformers does it, and an override wins in either spelling.
Json readModelDocument(const fs::path& folder, const Json& overrides);

} // namespace shardscope
