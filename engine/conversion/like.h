#pragma once

// `--like` names an example: a checkpoint that the loading run saved. No value of its tensors is read.

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

/// A config beside either checkpoint then describes both.
Layout openExample(const std::string& path, Layout& source);

/// Gives the source the example's names, ties and groups, and the request all of its settings that it leaves open.
/// Returns warnings. Refuses an example of another model.
std::vector<std::string> followExample(const Layout& example, Layout& source, ReshapeRequest& request);

/// Gives an example for each further model of the source's folder. They are empty if `like` is.
std::vector<std::string> otherExamplesIn(const std::string& like, std::size_t count);

} // namespace shardscope
