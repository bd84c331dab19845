#pragma once

// DeepSpeed loads by position, so the order of parameters in the optimizer's groups must be proven or given.

#include "engine/formats/common/state_dict.h"

namespace shardscope {

/// Tells whether names that differ only in their numbers, as those of layers do, come in rising order.
bool layersAscend(const std::vector<std::string>& names);

/// Judges state that was saved under parameter names. FSDP1 lists them in the order of its flat parameters without
/// saying so, so the order counts as proven only where the model's own state dict agrees with it.
GroupEvidence evidenceOf(const std::vector<NamedGroup>& groups, TensorTable& model);

/// Gives the groups the members and order of `--names`. Each parameter keeps its state and hyperparameters.
void regroup(LayoutBuilder& builder, const GroupNames& names);

/// Says why a run cannot load the layout's groups, if less than `needed` is proven about them.
std::optional<Finding> unprovenGroups(const Layout& layout, bool hasGroups, GroupEvidence needed);

} // namespace shardscope
