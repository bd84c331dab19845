#pragma once

// Companions are the files and folders that belong to a checkpoint although its format does not read them.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Adds to Layout::companions whatever the reader has left in the listing.
void listCompanions(Layout& layout, const Listing& listing);

/// Copies the source's model files and companions to their places around a sharded output. Each of the output's ranks
/// gets a random state.
void carryCompanions(TargetBuilder& builder);

/// Tells whether this file of a trainer's or model's folder holds the checkpoint's weights once more.
bool isModelCopy(const Layout& layout, const Companion& companion);
bool isUnusableModelCopy(const Layout& layout, const std::string& name);

} // namespace shardscope
