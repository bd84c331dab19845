#pragma once

// The Hugging Face Trainer and Accelerate save a folder around a checkpoint of any format. It holds the trainer's
// progress, the scheduler and each rank's random state, and it is the path that the trainer resumes from.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Tells by file names which trainer saved the folder, even if the save did not finish.
std::optional<TrainerKind> trainerOf(const Listing& listing);

/// Sets Layout::trainer's progress, and reports what the trainer needs to resume and does not find.
void readTrainerFolder(LayoutBuilder& builder, const Listing& listing);

/// Returns the rank whose random state a file of this name holds, if it holds one.
std::optional<int> randomStateRankOf(std::string_view name);
std::string randomStateFileName(TrainerKind trainer, int rank, int ranks);
std::string schedulerFileName(const TrainerFolder& trainer);
/// Keeps the trainer's file of the scheduler from being carried along, so that a changed state takes its place.
void dropSchedulerFile(Layout& layout);
inline constexpr std::string_view scalerFile = "scaler.pt";

/// Tells whether the Trainer or Accelerate saved the folder around this checkpoint.
bool isOfHuggingFace(const Layout& layout);
/// Tells whether DeepSpeed loads a format, rather than PyTorch itself.
bool isOfDeepSpeed(std::string_view format);

} // namespace shardscope
