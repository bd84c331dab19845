#pragma once

// The registry lists the formats, and what finding a checkpoint needs to know about them.

#include "engine/formats/common/format.h"

namespace shardscope {

/// They are in the order in which they are tried.
const std::vector<Format>& formats();
/// Gives the first that recognises the listing, or null.
const Format* formatOf(const Listing& listing);
const Format& formatNamed(std::string_view name);
/// Tells whether the format cuts tensors into pieces for its ranks.
bool isSharded(const Format& format);

/// Returns the checkpoint's folder for a path deep inside it, and otherwise the path itself.
Location enclosingCheckpoint(const Location& path);

bool isSaveOfOurs(const Listing& listing);

/// Names a format that is known but not read, and returns nothing for anything else.
std::string describeForeign(const Listing& listing);

} // namespace shardscope
