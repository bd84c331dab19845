#pragma once

// An edit does not know what will be written. These functions keep an output consistent with the edits of its source.

#include "engine/conversion/plan.h"
#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Refuses a target that the edits would leave wrong, and adds what they ask of the loading run.
void requireFitAfterEdits(TargetBuilder& builder, const Format& format, bool keepsOptimizer);

/// Keeps the model that a trainer exported beside its shards from being copied, if the edits have outdated it. Returns
/// the name of one of its files, or nothing.
std::string withdrawStaleModelCopy(std::shared_ptr<const Layout>& source);

/// Plans that model anew from the edited weights. Returns null, with a warning in `shards`, if that cannot be done.
std::shared_ptr<const Plan> planModelCopy(const std::shared_ptr<const Layout>& source, const std::string& staleCopy,
                                          const ReshapeRequest& request, Target& shards);

} // namespace shardscope
