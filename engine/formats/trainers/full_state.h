#pragma once

// Without DeepSpeed or sharded state, a trainer saves its model in one file and its optimizer in another, as full
// tensors. FSDP's full state keeps the optimizer's state under names, and a plain run keeps it by position.

#include "engine/formats/common/format.h"

namespace shardscope {

inline constexpr std::string_view fsdpFullFormat = "fsdp-full";
inline constexpr std::string_view plainFormat = "plain";
inline constexpr std::string_view fsdpFullModelFile = "pytorch_model_fsdp.bin";

inline bool isFullState(std::string_view format) {
    return format == fsdpFullFormat || format == plainFormat;
}

bool recognisesFsdpFull(const Listing& listing);
bool recognisesPlain(const Listing& listing);

/// Writes either format, as the target's layout names it.
void writeFullState(TargetBuilder& builder);

} // namespace shardscope
