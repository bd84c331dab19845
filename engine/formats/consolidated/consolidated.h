#pragma once

// Consolidated formats hold full tensors: safetensors, torch.save, and Hugging Face folders of either.

#include "engine/formats/common/format.h"

namespace shardscope::consolidated {

/// `merge --optimizer` writes moments as "optimizer.ROLE.NAME".
inline constexpr std::string_view momentPrefix = "optimizer.";

/// What a lone torch.save file held, and under which keys. The model has no key if its tensors lie at the top.
struct TorchDetails : FormatDetails {
    py::Value root;
    std::string modelKey;
    std::string optimizerKey;
    std::string schedulerKey;
};

bool recognisesFolder(const Listing& listing);
bool recognisesSafetensors(const Listing& listing);
bool recognisesTorch(const Listing& listing);
void read(LayoutBuilder& builder);

void writeSafetensors(TargetBuilder& builder);
void writeTorch(TargetBuilder& builder);
void writeFolder(TargetBuilder& builder);

/// Writes the source's own kind of file or folder again, with every name and type as it is.
void rewrite(TargetBuilder& builder);
/// Writes a torch.save file that has the model, the optimizer and the scheduler where the source has them.
void rewriteTorch(TargetBuilder& builder, const TorchDetails& saved, std::string name);

} // namespace shardscope::consolidated
