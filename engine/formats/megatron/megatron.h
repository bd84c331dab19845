#pragma once

// Megatron saves either torch_dist, which is built on DCP, or a torch.save file for each model-parallel rank.

#include "engine/formats/common/format.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::megatron {

inline constexpr std::string_view distFormat = "megatron";
inline constexpr std::string_view torchFormat = "megatron-torch";

inline bool isFormat(std::string_view name) {
    return name == distFormat || name == torchFormat;
}

bool recognisesDist(const Listing& listing);
void readDist(LayoutBuilder& builder);
void writeDist(TargetBuilder& builder);

bool recognisesTorch(const Listing& listing);
void readTorch(LayoutBuilder& builder);
void writeTorch(TargetBuilder& builder);

/// Lists the files and folders of a save in either format.
std::vector<std::string> membersIn(const Listing& listing);

/// Tells whether the tensors have the names of Megatron core.
bool hasOwnNames(const Layout& layout);

/// Gives a model of Megatron, BLOOM's trainer or GPT-NeoX as transformers has it in memory, with a config. Returns
/// nothing for other names, or if neither args nor a config say what the model is. Refuses what has no counterpart.
std::optional<Layout> inTransformersForm(const Layout& layout);

/// Gives the groups and the scheduler of a layout in that form the keys that PyTorch and DeepSpeed look for.
void handOverOptimizer(Layout& layout);

/// Gives any source the names, args and groups that the writers need. `example` is the checkpoint of --like, or null.
void fitToMegatron(Layout& source, const Layout* example, ReshapeRequest& request);

/// Spells the names as the local layers do, and cuts the vocabulary's padding down to what `other` has.
Layout comparableWith(const Layout& other, Layout layout);

} // namespace shardscope::megatron
