#pragma once

// The order of parameters in the optimizer's groups. DeepSpeed loads by position, so it must be proven or given.

#include "engine/formats/common/state_dict.h"

namespace shardscope {

/// Whether names that differ only in their numbers, as those of layers do, come in rising order.
bool layersAscend(const std::vector<std::string>& names);

/// For state that was saved under parameter names. FSDP1 lists them in the order of its flat parameters, and nothing
/// says that it did, so the order counts as proven only where the model's own state dict agrees with it.
GroupEvidence evidenceOf(const std::vector<NamedGroup>& groups, TensorTable& model);

/// Gives the groups the members and order of `--names`. Each parameter keeps its state and hyperparameters.
void regroup(LayoutBuilder& builder, const GroupNames& names);

/// Says why a job cannot load the layout's groups, if less than `needed` is proven about them.
std::optional<Finding> unprovenGroups(const Layout& layout, bool hasGroups, GroupEvidence needed);

} // namespace shardscope
