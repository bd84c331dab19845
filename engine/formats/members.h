#pragma once

// Names decide which entries of a folder make up the checkpoint in it. All others are the user's, or other steps.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Lists the entries of `old` that a loader would mix with the checkpoint in `fresh`, or take instead of it, and that
/// `fresh` has no entry for. `fresh` need not be on disk; `step` is its step, if known.
std::set<std::string> staleMembers(const Listing& old, const Listing& fresh, std::optional<Index> step);

/// Tells whether a folder of `fresh` holds nothing but what is named after the model's tensors.
bool isTensorFolder(const Listing& fresh, std::string_view name);

/// A loader begins with the entries of the highest precedence. If they go first and come last, a checkpoint that is
/// replaced entry by entry never looks whole in between.
int precedenceOf(std::string_view name, bool isFolder);

} // namespace shardscope
