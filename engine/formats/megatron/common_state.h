#pragma once

// Both formats save the same dict around their tensors: the args, the iteration, the optimizer's groups and the rest.

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/megatron/ranks.h"

namespace shardscope::megatron {

inline constexpr std::string_view commonFile = "common.pt";
inline constexpr std::string_view backendFile = "metadata.json";
inline constexpr std::string_view rankFile = "model_optim_rng.pt";
inline constexpr std::string_view flatStateFile = "distrib_optim.pt";
inline constexpr std::string_view runConfigFile = "run_config.yaml";
inline constexpr std::string_view trainStateFile = "train_state.pt";

struct Details : FormatDetails {
    Degrees degrees;
    /// This is empty unless the files show it.
    std::optional<LayerImpl> impl;
    bool hasDistributedOptimizer = true;
    py::Value gradScaler;
    /// torch_dist has the ranks' random states as objects with these keys, and the other format in these folders.
    py::Items rankStates;
    /// This is empty unless the source is torch_dist, and then lists the stacks whose keys have no layer numbers.
    std::optional<std::set<std::string>> stackedLayers;
    /// Megatron-Bridge and recent releases count the samples in this file.
    Location trainState;
    /// A source of another trainer asks these settings of the run.
    std::vector<std::string> requirements;
};

/// Takes the args, the step and the scheduler, and reads the files beside the shards.
void readCommonState(LayoutBuilder& builder, const py::Value& common, Details& details);

/// Gives a degree of the args, or else the one that the files show.
int degreeIn(const py::Value& args, std::string_view key, Index shown);
/// Sets the layout's degrees, for a run of at least that many ranks.
void setTopology(Layout& layout, const Degrees& degrees, int ranks);
/// Gives what the args say, if they say it.
std::optional<LayerImpl> implOf(const py::Value& args);

/// Lists the state dicts of the optimizers, of which a run with expert parallelism chains several.
py::List optimizersIn(const py::Value& saved);
/// Mixed precision wraps PyTorch's state dict in another.
const py::Value& innerStateOf(const py::Value& optimizer);
void readGradScaler(LayoutBuilder& builder, const py::Value& scaler, Details& details);

/// Keeps a layer's `_extra_state`, unless it is empty, as it is without FP8.
void keepExtraState(TrainingState& state, const std::string& name, const py::Value& value);
void reportUnreadState(LayoutBuilder& builder, const std::string& reason);

} // namespace shardscope::megatron
