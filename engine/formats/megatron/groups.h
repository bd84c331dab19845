#pragma once

// Megatron saves its groups without their members, and sorts parameters into them by a fixed rule.

#include "engine/formats/common/layout_builder.h"

namespace shardscope::megatron {

struct GroupKind {
    bool decays = true;
    /// The embedding and the head can have a learning rate of their own.
    bool isDecoupled = false;
    auto operator<=>(const GroupKind&) const = default;
};

GroupKind kindOfParameter(const Tensor& tensor, const py::Value& args);
/// Returns nothing for a group that Megatron's rule does not make.
std::optional<GroupKind> kindOfGroup(const py::Value& group);

/// Puts the tensors that have optimizer state into groups. `optimizers` are the saved state dicts. The experts' groups
/// repeat the others, and are joined with them.
void readGroups(LayoutBuilder& builder, const py::List& optimizers);

} // namespace shardscope::megatron
