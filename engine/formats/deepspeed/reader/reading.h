#pragma once

// The steps of reading a DeepSpeed checkpoint. Each model-parallel rank is read as a model of its own, and
// assemble() joins them.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/names.h"

namespace shardscope::deepspeed {

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

/// One of the optimizer's flat vectors in one file.
struct FlatVector {
    std::string role;
    DType dtype = DType::F32;
    Index count = 0;
    Address address;
};

/// One rank's partition of a group or ZeRO-3 sub-group.
struct Partition {
    /// The master first.
    std::vector<FlatVector> vectors;
    py::Value scalars = py::makeDict();
    /// From `param_slice_mappings`, if the model file has no `param_shapes`.
    std::vector<std::string> mapped;
};

struct Shard {
    FileId file = 0;
    std::vector<Partition> partitions;
    std::vector<Index> partitionCounts;
    std::optional<Index> step;
    bool isStage3 = false;
    /// Under ZeRO-3: the learning rates, weight decays and loss scale, which all ranks of a run share.
    std::vector<double> settings;
};

/// A file that is read before it is added to the layout: the topology decides which files belong.
struct EarlyFile {
    std::string name;
    FileStamp stamp;
    TorchFile content;

    /// Makes it that file of the layout, if the names agree.
    bool becomes(File& file) const;
};

struct ModelRank {
    int pp = 0;
    int tp = 0;
    /// One, or under ZeRO-3 one for each data-parallel rank, with their roots.
    std::vector<FileId> files;
    std::vector<py::Value> roots;
    /// The first readable root, or else that of another tensor-parallel rank.
    py::Value root;
    FileId file = 0;
    /// By data-parallel rank.
    std::vector<Shard> shards;
    /// The root of the first readable optimizer file.
    py::Value optimizer;
    NamedValues module;
    TensorTable table;
    std::vector<NamedGroup> groups;
    /// Kept by parameterShapesOf().
    mutable std::optional<std::vector<NamedShapes>> parameterShapes;
};

struct Reading {
    LayoutBuilder& builder;
    const Inventory inventory;
    /// The root of optimizer_state.pt, in a universal checkpoint.
    std::optional<py::Value> universal;
    std::shared_ptr<Details> details = std::make_shared<Details>();
    /// The first readable model file.
    py::Value head;
    /// Parameters are partitioned, and the model files hold placeholders.
    bool stage3 = false;
    bool hasShards = false;
    std::deque<ModelRank> ranks;

    Topology& topology() const { return builder.layout.topology; }
    const py::Value& zeroConfig() const { return head["ds_config"]["zero_optimization"]; }
    int globalRank(const ModelRank& rank, int dp = 0) const { return topology().rankOf({dp, rank.tp, rank.pp}); }
    /// An Error from `step` marks the file as damaged. It runs for an intact file only, unless `evenIfLost`.
    void blaming(FileId file, const std::function<void()>& step, bool evenIfLost = false) const;
};

/// Whether the release is known, and earlier than the given one.
bool isOlder(const py::Value& version, const std::vector<int>& release);
/// A list with an entry for each group or sub-group, or one entry for releases that list all together.
const std::vector<NamedShapes>& parameterShapesOf(const ModelRank& rank);

// model_reader.cpp
void readModule(Reading& reading, ModelRank& rank);
void readExperts(Reading& reading);
void readSideFiles(Reading& reading);

// pipeline_reader.cpp
/// Returns the step that finds the tied layers' files, which needs the masters.
std::function<void()> readLayers(Reading& reading);

// shard_reader.cpp
/// Reads the optimizer files, and rejects those of another save.
void loadShards(Reading& reading, bool bf16, const EarlyFile& first);
/// The dict that holds the scaler, and the optimizer's `param_groups`.
const py::Value& wrapperStateOf(const Reading& reading, const ModelRank& rank);
py::List parameterGroupsOf(const py::Value& wrapperState);

// partition_reader.cpp
void readPartitions(Reading& reading, ModelRank& rank);

// tied_layers.cpp
/// Takes every stage's tensors of the tied layers, and returns one for each name.
std::vector<Tensor> joinTiedLayers(Reading& reading, std::vector<Tensor> copies);

// excluded_parameters.cpp
/// Whether the model file says that it was saved without its frozen parameters.
bool recordsExclusion(const Reading& reading);
/// Needs the kinds of the ranks' tensors.
void reportExcludedParameters(Reading& reading);

// assembly.cpp
void assemble(Reading& reading);

} // namespace shardscope::deepspeed
