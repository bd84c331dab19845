#pragma once

// Accelerate saves several models in one folder, and numbers their files and those of their optimizers and schedulers.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Accelerate gives DeepSpeed this tag for its first model.
inline constexpr std::string_view acceleratesTag = "pytorch_model";

/// Gives the name that a file or folder of the first model has for another, as "optimizer_1.bin" for "optimizer.bin".
std::string nameForModel(std::string_view first, int number);
/// Tells which model a name such as "model_1.safetensors" belongs to. Any other name belongs to the first.
int modelNumberIn(std::string_view name);
/// Tells whether the name is that of a model in a trainer's folder.
bool namesSavedModel(std::string_view name);
/// Tells whether the name is that of an optimizer's file or folder in a trainer's folder.
bool namesSavedOptimizer(std::string_view name);

struct SavedModels {
    /// Each model has one file or folder. Those that the other names prove to be missing are listed too.
    std::vector<std::string> entries;
    /// The format is empty if each entry is a folder that is a checkpoint by itself.
    std::string_view format;
};

/// Returns nothing unless the trainer's folder has several models, or has a folder for each as verl's does.
std::optional<SavedModels> savedModelsIn(const Listing& folder, TrainerKind trainer);

} // namespace shardscope
