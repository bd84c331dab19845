#pragma once

// Consolidated formats hold full tensors: safetensors, torch.save, and Hugging Face folders of either.

#include "engine/formats/common/format.h"

namespace shardscope::consolidated {

/// `merge --optimizer` writes moments as "optimizer.ROLE.NAME".
inline constexpr std::string_view momentPrefix = "optimizer.";

bool recognisesFolder(const Listing& listing);
bool recognisesSafetensors(const Listing& listing);
bool recognisesTorch(const Listing& listing);
void read(LayoutBuilder& builder);

void writeSafetensors(TargetBuilder& builder);
void writeTorch(TargetBuilder& builder);
void writeFolder(TargetBuilder& builder);

} // namespace shardscope::consolidated
