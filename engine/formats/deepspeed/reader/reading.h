#pragma once

// These are the steps of reading a DeepSpeed checkpoint. Each model-parallel rank is read as a model of its own, and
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
    /// The master comes first.
    std::vector<FlatVector> vectors;
    py::Value scalars = py::makeDict();
    /// These names come from `param_slice_mappings`, if the model file has no `param_shapes`.
    std::vector<std::string> mapped;
};

struct Shard {
    FileId file = 0;
    std::vector<Partition> partitions;
    std::vector<Index> partitionCounts;
    std::optional<Index> step;
    bool isStage3 = false;
    /// All ZeRO-3 ranks of a run share these learning rates, weight decays and the loss scale.
    std::vector<double> settings;
};

/// A file that is read before it is added to the layout: the topology decides which files belong.
struct EarlyFile {
    std::string name;
    FileStamp stamp;
    TorchFile content;

    /// Fills in that file of the layout, if the names agree.
    bool becomes(File& file) const;
};

struct ModelRank {
    int pp = 0;
    int tp = 0;
    /// A rank has one model file, or under ZeRO-3 one for each data-parallel rank.
    std::vector<FileId> files;
    std::vector<py::Value> roots;
    /// This is the first readable root, or else that of another tensor-parallel rank.
    py::Value root;
    FileId file = 0;
    /// The shards are indexed by data-parallel rank.
    std::vector<Shard> shards;
    /// This is the root of the first readable optimizer file.
    py::Value optimizer;
    NamedValues module;
    TensorTable table;
    std::vector<NamedGroup> groups;
    /// Under AutoEP, these give the optimizer's number of groups, and the first of them for each of `groups`.
    std::size_t savedGroupCount = 0;
    std::vector<std::size_t> firstSavedGroups;
    /// parameterShapesOf() caches its result here.
    mutable std::optional<std::vector<NamedShapes>> parameterShapes;
};

struct Reading {
    LayoutBuilder& builder;
    const Inventory inventory;
    /// Only a universal checkpoint has this root of optimizer_state.pt.
    std::optional<py::Value> universal;
    std::shared_ptr<Details> details = std::make_shared<Details>();
    /// This is the root of the first readable model file.
    py::Value head;
    /// Parameters are partitioned, and the model files hold placeholders.
    bool stage3 = false;
    bool hasShards = false;
    std::deque<ModelRank> ranks;
    /// While the files are read, the topology counts the ranks that save. Under MiCS the run has more, this many.
    int dataRanks = 1;
    /// Ulysses' mpu makes DeepSpeed record the sequence ranks as tensor ranks, or even number its files by them.
    bool hasSequenceMpu = false;
    int sequenceRanksInNames = 1;

    Topology& topology() const { return builder.layout.topology; }
    const py::Value& zeroConfig() const { return head["ds_config"]["zero_optimization"]; }
    int globalRank(const ModelRank& rank, int dp = 0) const { return topology().rankOf({dp, rank.tp, rank.pp}); }
    /// Returns the number after `mp_rank_` in the names of that data-parallel rank's files.
    int numberInNames(const ModelRank& rank, int dp) const {
        return rank.pp * topology().tp + rank.tp + dp % sequenceRanksInNames;
    }
    /// Runs `step`, whose Error marks the file as damaged. It skips a file that is not intact, unless told otherwise.
    void blaming(FileId file, const std::function<void()>& step, bool evenIfDamaged = false) const;
};

/// Returns false if the version is not known.
bool isOlder(const py::Value& version, const std::vector<int>& release);
/// Returns an entry for each group or sub-group, or one entry for releases that list all together.
const std::vector<NamedShapes>& parameterShapesOf(const ModelRank& rank);

// variants.cpp
/// These two need the data-parallel size that the run records. `shard` is the root of an optimizer file.
void findUlysses(Reading& reading);
void findMics(Reading& reading, const py::Value& shard);
/// Tells whether only the first data-parallel rank of a ZeRO-3 run has saved a model file.
bool hasOneModelFile(const Reading& reading);
void reportOneModelFile(Reading& reading);
std::vector<std::string> variantsOf(const Reading& reading);

// autoep_reader.cpp
void findAutoEp(Reading& reading);
void readAutoEpExperts(Reading& reading);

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
/// Returns the dict that holds the scaler, and the optimizer's `param_groups`.
const py::Value& wrapperStateOf(const Reading& reading, const ModelRank& rank);
py::List parameterGroupsOf(const py::Value& wrapperState);

// partition_reader.cpp
void readPartitions(Reading& reading, ModelRank& rank);

// tied_layers.cpp
/// Takes every stage's tensors of the tied layers, and returns one for each name.
std::vector<Tensor> joinTiedLayers(Reading& reading, std::vector<Tensor> copies);

// excluded_parameters.cpp
/// Tells whether the model file says that it was saved without its frozen parameters.
bool recordsExclusion(const Reading& reading);
/// The kinds of the ranks' tensors must be known.
void reportExcludedParameters(Reading& reading);

// assembly.cpp
void assemble(Reading& reading);

} // namespace shardscope::deepspeed
