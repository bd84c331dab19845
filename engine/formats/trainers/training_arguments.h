#pragma once

// These are settings of the run that its checkpoint's format does not record.

#include "engine/formats/common/format.h"

namespace shardscope {

inline constexpr std::string_view trainingArgumentsFile = "training_args.bin";

/// These read a small torch.save file of a trainer's folder, and return None if it is absent or damaged.
py::Value loadTrainerFile(const Location& file);
py::Value loadTrainerFile(const Layout& source, std::string_view name);

/// Gives the 16-bit type that a run without DeepSpeed computed in, if its folder shows one.
std::optional<DType> mixedPrecisionOf(const Layout& source);

/// Tells the user what the trainer needs beside the shards: its batch size, and who makes the optimizer.
void requireTrainerSettings(TargetBuilder& builder);

} // namespace shardscope
