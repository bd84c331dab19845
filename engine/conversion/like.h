#pragma once

// `--like` names an example: a checkpoint that the loading run saved. No value of its tensors is read.

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

/// Gives the source the example's names, ties and groups, and the request all of its settings that it leaves open.
/// Returns warnings. Refuses an example of another model.
std::vector<std::string> followExample(Layout& source, ReshapeRequest& request);

/// Gives an example for each further model of the source's folder. They are empty if `like` is.
std::vector<std::string> otherExamplesIn(const std::string& like, std::size_t count);

} // namespace shardscope
