#pragma once

// A target run is the DeepSpeed run that is to load the output. Its loader checks almost nothing, so every choice here
// repeats what that run will compute for itself.

#include "engine/formats/common/target_builder.h"
#include "engine/formats/deepspeed/autotp.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/loss_scaler.h"
#include "engine/formats/deepspeed/names.h"

namespace shardscope::deepspeed {

/// A tensor as one model-parallel rank holds it.
struct Local {
    const Tensor* tensor = nullptr;
    /// In a flat group, the name has a local expert number.
    std::string name;
    const Split* split = nullptr;
    SlicePtr slice;
    Shape shape;
    int tp = 0;
    /// The tensor is part of this replica of the target.
    std::size_t replica = 0;
    int pp = 0;
    std::vector<std::string> aliases = {};
    Index count() const { return elementsOf(shape); }
};

/// One entry of the optimizer's `state`: a dense group, a capped piece of the experts, or a ZeRO-3 sub-group.
struct FlatGroup {
    /// This indexes the optimizer's `param_groups`.
    std::size_t saved = 0;
    /// Each share of the experts among the data-parallel ranks lists its members in flat order.
    std::vector<std::vector<Local>> shares;
};

/// The optimizer of one model-parallel rank.
struct RankGroups {
    std::vector<py::Value> hyperparameters;
    /// Each of the optimizer's groups comes from this group of the user's.
    std::vector<std::size_t> origins;
    std::vector<FlatGroup> flat;
};

struct ExpertLayer {
    int experts = 0;
    int ep = 1;
};

class TargetRun {
public:
    TargetRun(TargetBuilder& builder, bool universal);

    TargetBuilder& builder;
    const Layout& source;
    /// These are the source's details, or defaults if it has none.
    const Details& saved;
    const bool universal;
    /// The topology counts the ranks that have files. Under MiCS the run has more data-parallel ranks, `dataRanks`.
    Topology topology;
    int dataRanks = 1;
    std::optional<int> micsShardSize;
    std::string tag;
    bool bf16 = false;
    /// The optimizer has files of its own.
    bool hasShards = false;
    bool bf16Optimizer = false;
    Wrapper wrapper = Wrapper::None;
    LossScale lossScale;
    /// The groups' hyperparameters are complete.
    std::vector<ParameterGroup> groups;
    bool isNameless = false;

    bool pipeline = false;
    std::map<int, int> stageOfLayer;
    std::map<std::string, TiedLayer> tiedLayers;
    std::map<std::string, ExpertLayer> expertLayers;
    bool expertsSpanTensorRanks = false;
    std::optional<AutoEp> autoEp;

    bool isStage3() const { return topology.zeroStage == 3 && !universal; }
    int modelRank(Coordinates at) const { return at.pp * topology.tp + at.tp; }
    /// A tensor in a group is trainable. Any other keeps the source's kind, where unknown means a buffer.
    TensorKind kindOf(const Tensor& tensor) const { return m_kinds[indexOf(tensor)]; }
    /// Returns null if its rank holds the full tensor.
    const Split* splitOf(const Tensor& tensor) const { return m_splits[indexOf(tensor)].get(); }
    /// Lists the tensors on this rank in order, with all the experts that it shares with its data-parallel peers.
    /// AutoEP's experts are not among them.
    std::vector<Local> localsOf(Coordinates at) const;
    RankGroups groupsOf(Coordinates at) const;
    py::Value clientStateOf(Coordinates at) const;
    /// Makes a model file's root from the items, the counters and sizes that every loader reads, and the user's keys.
    py::Value modelRoot(Coordinates at, py::Items items) const;
    /// Returns the scaler, stage and clipping, as an optimizer wrapper saves them.
    py::Items wrapperItems() const;
    /// Fills the placement with the local tensor's values in that role. Moments that it lacks stay zero.
    void place(const Local& local, std::string_view role, DType dtype, Placement placement, std::size_t copy = 0,
               std::size_t copies = 1) const;
    /// Does what place() does, in a storage of its own.
    py::Value addTensor(FileId file, const Local& local, std::string_view role, DType dtype, std::size_t copy = 0,
                        std::size_t copies = 1) const;
    FileId addFile(const std::string& name, Coordinates at) const {
        return builder.addFile(tag + "/" + name, topology.rankOf(at));
    }

    // target_autoep.cpp
    bool holdsStackedExperts(const Tensor& tensor) const;
    /// Cuts one of `shares` equal shares out of transformers' stacked experts, as AutoEP's matrices in their order.
    std::vector<Local> expertsOf(const std::vector<const Tensor*>& stacked, Index share, Index shares) const;
    /// Returns what the tensor is to a run on one rank: itself under the run's name, or AutoEP's matrices of it.
    std::vector<Local> parametersOf(const Tensor& tensor) const;
    /// Adds what AutoEP records in the model file of that data-parallel rank.
    py::Value withAutoEpKeys(const py::Value& root, int dp) const;

private:
    std::size_t indexOf(const Tensor& tensor) const { return &tensor - source.tensors.data(); }
    std::optional<Local> localOf(const Tensor& tensor, Coordinates at) const;

    py::Value lossScaler() const;

    // target_run.cpp
    void chooseTopology();
    void chooseGroups();
    void chooseOptimizerForm();
    void stateRequirements() const;
    // target_variants.cpp
    void chooseMics();
    /// Returns the source's size of secondary partitions, if the target has them too.
    std::optional<Index> hpzSize() const;
    py::Value withVariants(py::Value config) const;
    void stateVariantRequirements() const;
    // target_autoep.cpp
    void chooseAutoEp();
    void checkAutoEpBlocks() const;
    bool isDiscardedByAutoEp(const Tensor& tensor) const;
    void renameForAutoEp(Local& local) const;
    py::Value autoEpLayersOf(int dp) const;
    py::Value autoEpConfig() const;
    // target_slices.cpp
    void cutTensors();
    /// Returns this stage's replica of a tied layer's untied parameter, if the stages still correspond.
    std::optional<std::size_t> stageCopyOf(const Local& local, const Content& values) const;
    // target_stages.cpp
    void chooseStages();
    // target_groups.cpp
    void findExperts();
    /// Returns the expert-parallel size of the tensor, which is 0 for a dense one.
    int expertDegreeOf(const Tensor& tensor) const;
    void chooseGroupLimits();
    std::vector<std::vector<Local>> membersOf(std::size_t group, int ep, Coordinates at) const;
    std::vector<std::pair<int, int>> groupOrder() const;

    std::vector<TensorKind> m_kinds;
    std::vector<std::shared_ptr<const Split>> m_splits;
    std::optional<Index> m_paddedVocabulary;
    /// This is AutoTP's `sub_param_shard_widths` at the new degree.
    py::Items m_partWidths;
    /// This is set if AutoTP is to cut a source that does not say how.
    std::optional<AutoTpPlan> m_autoTp;
    bool m_roundRobin = false;
    Index m_subGroupSize = 0;
    Index m_maxGroupSize = 0;
};

// model_writer.cpp
/// Writes the model, layer and expert files of one model-parallel rank.
void writeModel(const TargetRun& run, Coordinates at, const RankGroups& groups);

// optimizer_writer.cpp
void writeShards(const TargetRun& run, Coordinates at, const RankGroups& groups);
/// Makes the model file's `optimizer` for a run without ZeRO.
py::Value wrappedOptimizer(const TargetRun& run, FileId file, const RankGroups& groups);
/// Makes `param_groups` for an optimizer with one parameter for each flat group.
py::Value flatParameterGroups(const RankGroups& groups);
/// Returns the state of these members that is no vector, such as `step`.
py::Value scalarStateOf(const TargetRun& run, const std::vector<Local>& members);

} // namespace shardscope::deepspeed
