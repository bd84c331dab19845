#pragma once

#include "engine/formats/common/format.h"

namespace shardscope::deepspeed {

/// The release whose form we write.
inline constexpr const char* writtenVersion = "0.19.6";

/// In a model file that we wrote: the source lacked frozen parameters, and so does this.
inline constexpr std::string_view excludesFrozenKey = "shardscope_excludes_frozen";

enum class Wrapper : std::uint8_t { None, Fused, Unfused };

struct TiedLayer {
    /// The uses that have a layer file. One with a forward function of its own has none.
    std::set<int> files;
    std::set<int> stages;
};

/// What a checkpoint says about the job that wrote it, and that a job which resumes it will repeat.
struct Details : FormatDetails {
    bool bf16Optimizer = false;
    bool roundRobin = false;
    /// Of an optimizer that was saved in the model file.
    std::optional<Wrapper> wrapper;
    py::Value gradientClipping;
    /// The values of `sub_group_size` and `max_group_size` that give the saved groups.
    std::optional<Range> subGroupSizes;
    std::optional<Range> maxGroupSizes;
    /// The user's keys of each model-parallel rank.
    std::vector<py::Value> clientStates;
    std::optional<py::Value> moduleAttributes;
    /// Some frozen parameters were not saved, or not so that they can be read.
    bool lacksFrozen = false;
    /// The finding that says so, if they were not saved.
    std::optional<Finding> exclusion;

    /// Tensors that a rule would join as slices, although their ranks' values look like copies.
    std::set<std::string> possibleCopies;

    bool pipeline = false;
    bool layerFilesHaveModelAxis = true;
    /// Every layer that has a file or a parameter.
    std::map<int, int> stageOfLayer;
    std::map<std::string, TiedLayer> tiedLayers;

    /// By the name of the MoE layer.
    std::map<std::string, int> expertDegrees;
    /// Experts are not cut, and their parallelism runs over the data and tensor ranks together.
    bool expertsSpanTensorRanks = false;
    /// The optimizer's groups, as indices of the user's groups with an expert degree, or 0 for the dense part.
    std::vector<std::pair<int, int>> groupOrder;
};

bool recognises(const Listing& listing);
void read(LayoutBuilder& builder);
/// The model files of a universal checkpoint. `optimizer` is the root of its optimizer_state.pt.
void readWithoutShards(LayoutBuilder& builder, const py::Value& optimizer);
void write(TargetBuilder& builder);

} // namespace shardscope::deepspeed
