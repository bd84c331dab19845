#pragma once

// The reader and the writers share these names and facts about a checkpoint of Lightning's.

#include "engine/formats/common/format.h"

namespace shardscope::lightning {

/// Only the Trainer saves this key. Fabric saves the user's keys and nothing else.
inline constexpr std::string_view versionKey = "pytorch-lightning_version";
inline constexpr std::string_view optimizersKey = "optimizer_states";
inline constexpr std::string_view schedulersKey = "lr_schedulers";
/// The Trainer and Fabric both give DeepSpeed this tag.
inline constexpr std::string_view tag = "checkpoint";

inline bool isOfTrainer(const Layout& layout) {
    return layout.state.other[versionKey].isString();
}

/// What a single file holds beside its tensors and keys.
struct FileDetails : FormatDetails {
    /// This gives each group's index in the list of optimizers.
    std::vector<std::size_t> optimizerOfGroup;
    /// Each group has the numbers under which its parameters were saved.
    std::vector<py::List> savedKeys;
    /// The state dict's attributes hold the version of each module.
    std::optional<py::Value> moduleAttributes;
};

/// Reads the optimizers, which the reader of torch.save files has left among the user's keys.
void readOptimizers(LayoutBuilder& builder);

} // namespace shardscope::lightning
