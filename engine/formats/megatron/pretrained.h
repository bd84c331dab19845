#pragma once

#include "engine/layout/layout.h"
#include "engine/models/model.h"

namespace shardscope::megatron {

/// Gives the model that a checkpoint of Megatron core holds: that of its config, or else the one that its args
/// describe. Returns null if it has neither, and refuses args that compute another function.
std::shared_ptr<const Model> modelOf(const Layout& layout);

/// The tokenizer of the model lies in `folder`.
std::shared_ptr<const Model> modelInMemory(const Json& config, Location folder);

} // namespace shardscope::megatron
