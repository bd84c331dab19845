#pragma once

#include "engine/formats/deepspeed/autoep.h"

namespace shardscope::deepspeed {

/// We write checkpoints in the form of this release.
inline constexpr const char* writtenVersion = "0.19.6";

/// This key in a model file that we wrote says that the source lacked frozen parameters, and so does the output.
inline constexpr std::string_view excludesFrozenKey = "shardscope_excludes_frozen";

/// This key of `zero_optimization` gives the size of ZeRO++'s secondary partitions, which no file holds.
inline constexpr std::string_view hpzSizeKey = "zero_hpz_partition_size";

enum class Wrapper : std::uint8_t { None, Fused, Unfused };

struct TiedLayer {
    /// These uses have a layer file. A use with a forward function of its own has none.
    std::set<int> files;
    std::set<int> stages;
};

/// What a checkpoint says about the run that wrote it, and that a run which resumes it will repeat.
struct Details : FormatDetails {
    bool bf16Optimizer = false;
    bool roundRobin = false;
    /// The wrapper is set if the optimizer was saved in the model file.
    std::optional<Wrapper> wrapper;
    py::Value gradientClipping;
    /// These values of `sub_group_size` and `max_group_size` give the saved groups.
    std::optional<Range> subGroupSizes;
    std::optional<Range> maxGroupSizes;
    /// Each model-parallel rank has its own dict of the user's keys.
    std::vector<py::Value> clientStates;
    std::optional<py::Value> moduleAttributes;
    /// Some frozen parameters were not saved, or not so that they can be read.
    bool lacksFrozen = false;
    /// This finding is set if frozen parameters were not saved at all.
    std::optional<Finding> exclusion;

    /// A rule would join these tensors as slices, although their ranks' values look like copies.
    std::set<std::string> possibleCopies;

    bool pipeline = false;
    bool layerFilesHaveModelAxis = true;
    /// Every layer that has a file or a parameter is listed.
    std::map<int, int> stageOfLayer;
    std::map<std::string, TiedLayer> tiedLayers;

    /// The key is the name of the MoE layer.
    std::map<std::string, int> expertDegrees;
    /// Experts are not cut, and their parallelism runs over the data and tensor ranks together.
    bool expertsSpanTensorRanks = false;
    /// Each group of the optimizer is the index of a user's group and an expert degree, which is 0 for the dense part.
    std::vector<std::pair<int, int>> groupOrder;
    std::optional<AutoEp> autoEp;

    /// Ulysses' ranks count as data-parallel ones, unless they are copies that all save the same files.
    int sequenceRanks = 1;
    bool sequenceRanksAreCopies = false;
    /// Under MiCS, only this many of the data-parallel ranks save, and the others repeat them.
    std::optional<int> micsShardSize;

    /// An AutoTP checkpoint of the loading run gives its `universal_checkpoint_info`, and each tensor's slices by name.
    py::Value exampleInfo;
    std::map<std::string, std::shared_ptr<const Split>> exampleSplits;
};

bool recognises(const Listing& listing);
void read(LayoutBuilder& builder);
/// Reads the model files of a universal checkpoint. `optimizer` is the root of its optimizer_state.pt. AutoEP's
/// tensors keep their own names, for the caller to join.
void readWithoutShards(LayoutBuilder& builder, const py::Value& optimizer);
void write(TargetBuilder& builder);

} // namespace shardscope::deepspeed
