#pragma once

// Trainers and loaders give files these names, which more than one format needs to know.

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardscope {

inline constexpr std::string_view trainerStateFile = "trainer_state.json";

/// FSDP's sharded state is two DCP checkpoints side by side.
inline constexpr std::string_view fsdpModelFolder = "pytorch_model_fsdp_0/";
inline constexpr std::string_view fsdpOptimizerFolder = "optimizer_0/";

/// A trainer exports its model under one of these names. They are in the order in which transformers looks.
inline constexpr std::array<std::string_view, 6> exportedModelFiles{
    "model.safetensors",         "model.safetensors.index.json",
    "pytorch_model.bin",         "pytorch_model.bin.index.json",
    "adapter_model.safetensors", "adapter_model.bin"};

/// A file in a save folder that says which of its folders is the latest.
struct TagMarker {
    std::string_view file;
    std::string (*folderOf)(std::string_view content);
};
const std::vector<TagMarker>& tagMarkers();
bool isTagMarker(std::string_view name);

/// Tells whether a lone file of this name is likely a checkpoint.
bool isCheckpointFileName(std::string_view name);

/// Tells whether a name from inside a checkpoint is one file or folder name, and so cannot lead elsewhere.
bool isPlainName(std::string_view name);

/// Gives what the names of a series, such as layers or steps, have in common.
std::string withoutDigits(std::string name);

/// Tells whether the name is that of one rank's file among several, as in "model_rank_3.pt".
bool namesOneRank(const std::string& name);
/// Gives what such a name has in common with those of the other ranks' files.
std::string withoutRank(std::string name);

/// Gives the numbers that stand for the braces in a pattern such as "layer_{}-model_{}.pt", if the name fits it.
std::optional<std::vector<int>> matchNumbers(std::string_view name, std::string_view pattern);

} // namespace shardscope
