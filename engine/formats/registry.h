#pragma once

// The list of formats, and what finding a checkpoint needs to know about them.

#include "engine/formats/common/format.h"

namespace shardscope {

/// They are in the order in which they are tried.
const std::vector<Format>& formats();
/// Gives the first that recognises the listing, or null.
const Format* formatOf(const Listing& listing);
const Format& formatNamed(std::string_view name);

/// For a path deep inside a checkpoint's folder, that folder; otherwise the path itself.
Location enclosingCheckpoint(const Location& path);

/// Whether our own trainer saved this tag folder.
bool isSaveOfOurs(const Listing& listing);

/// Names a format that is known but not read; empty for anything else.
std::string describeForeign(const Listing& listing);

} // namespace shardscope
