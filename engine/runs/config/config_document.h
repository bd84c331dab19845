#pragma once

// These functions treat a config as plain JSON, before it has any meaning: files, overrides and differences.

#include "engine/support/file.h"
#include "engine/support/finding.h"
#include "engine/support/json.h"

namespace shardscope {

/// Relative paths in it become absolute, from `folder`. Of duplicate keys the last stays, with a note.
Json parseConfig(std::string_view text, std::string_view origin, const fs::path& folder,
                 std::vector<Finding>& findings);
Json readConfigFile(const fs::path& file, std::vector<Finding>& findings);

/// Objects merge key by key, anything else is replaced, and null removes a key.
void mergeConfig(Json& base, const Json& overrides);

/// Applies "KEY.PATH=VALUE". The value is JSON if it parses as such, and else text. Paths are relative to `folder`.
void applyAssignment(Json& config, std::string_view assignment, const fs::path& folder);

/// Lists every leaf as ("optimizer.params.lr", value), in the document's order. Lists are leaves.
Json::Object flattenConfig(const Json& config);

/// Tells whether the text has the form "owner/model".
bool isHubName(const std::string& text);
bool hasTokenizer(const fs::path& folder);
/// Tells whether the folder has a tokenizer that gives some letter another id than its byte.
bool hasOwnTokens(const fs::path& folder);

/// Reads the folder's config.json and applies `overrides`. Where transformers knows two spellings of a setting, the
/// folder's is resolved as transformers does it, and an override wins in either spelling.
Json readModelDocument(const fs::path& folder, const Json& overrides);

} // namespace shardscope
