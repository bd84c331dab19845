#pragma once

// Every checkpoint is the same thing: logical tensors, cut into pieces, stored at byte ranges.

#include "engine/containers/python_value.h"
#include "engine/containers/record.h"
#include "engine/shapes/placement.h"
#include "engine/support/finding.h"
#include "engine/support/topology.h"

namespace shardscope {

/// What a tensor's values are for. Other optimizer state keeps the optimizer's own key, such as "momentum_buffer".
namespace role {
/// The model's own parameter or buffer, in training precision.
inline constexpr std::string_view weight = "weight";
inline constexpr std::string_view master = "master";
inline constexpr std::string_view expAvg = "exp_avg";
inline constexpr std::string_view expAvgSq = "exp_avg_sq";
/// A 1-bit optimizer's state. Worker errors have one replica per rank, and these differ.
inline constexpr std::string_view workerError = "worker_error";
inline constexpr std::string_view serverError = "server_error";
inline constexpr std::string_view mask = "exp_avg_mask";

inline bool isCompressionState(std::string_view name) {
    return name == workerError || name == serverError || name == mask;
}
/// Optimizer state that training cannot resume without.
inline bool isMoment(std::string_view name) {
    return name != weight && name != master && !isCompressionState(name);
}
} // namespace role

SHARDSCOPE_ENUM(FileStatus, Ok, Missing, Damaged, Stray);

struct File {
    /// Relative to the checkpoint's folder.
    std::string name;
    Location location;
    FileStatus status = FileStatus::Ok;
    /// The rank that wrote it, as in Topology::rankOf.
    int rank = 0;
    /// As when it was opened. A target's stamp has only the size.
    FileStamp stamp;
    std::vector<Record> records;
    /// An export of the weights needs nothing in it, and so goes on if it is damaged.
    bool onlyForResuming = false;
};

struct Part {
    SlicePtr slice;
    Placement placement;
    /// In a target: the replica of the source that this part keeps, instead of their combined value.
    std::optional<std::size_t> origin = {};
};

/// Parts that together hold each element of the tensor once.
using Replica = std::vector<Part>;

/// How replicas give the tensor's value. Equal ones must agree. Of First ones, such as a norm's running statistics, the
/// first counts. A Computed value is that of the content's expression.
SHARDSCOPE_ENUM(Combine, Equal, First, Computed);

class Expression;

/// One role of one tensor: stored pieces, or an expression over them or over other contents.
struct Content {
    std::string role;
    DType dtype = DType::F32;
    std::vector<Replica> replicas;
    Combine combine = Combine::Equal;
    std::shared_ptr<const Expression> expression;
};

/// Unknown is for formats that do not say, such as safetensors. Nameless is optimizer state whose parameter is not
/// known; its name gives the group and index.
SHARDSCOPE_ENUM(TensorKind, Unknown, Trainable, Frozen, Buffer, Nameless);

/// Axis cuts the tensor. The next three give every rank a whole copy. Unknown ones are kept as the ranks' slices,
/// stacked.
SHARDSCOPE_ENUM(SplitKind, Axis, Replicated, Average, Sum, Unknown);

/// How tensor parallelism divides a tensor.
struct Split {
    SplitKind kind = SplitKind::Unknown;
    int axis = 0;
    /// The relative sizes of fused parts along the axis, each of which is cut by itself; empty for one part.
    std::vector<Index> parts;
    /// Rows are padded before they are cut.
    bool vocabulary = false;
    /// What each of the source's ranks holds, and its shape there, so that the same degree keeps them.
    std::vector<SlicePtr> slices;
    std::vector<Shape> shapes;
};

struct Tensor {
    /// The model's own name, with global layer and expert numbers.
    std::string name;
    TensorKind kind = TensorKind::Unknown;
    /// Without padding.
    Shape shape;
    /// The other names of a tied weight.
    std::vector<std::string> aliases;
    /// Index into TrainingState::groups.
    std::optional<int> group;
    std::vector<Content> contents;
    /// The optimizer's state for this parameter that is not shaped like it, such as `step`: a dict, or None.
    py::Value scalars;
    /// Null unless the source is tensor-parallel, or says how it would be.
    std::shared_ptr<const Split> split;
    /// The precision of training, where no weight is stored in it.
    std::optional<DType> precision;

    const Content* find(std::string_view role) const;
    /// The most exact weights: the master if there is one. Null for moments without a weight.
    const Content* bestWeights() const;
    /// The type that the model holds it in.
    DType weightType() const;
    /// Finds or appends.
    Content& content(std::string_view role, DType dtype);
};

/// One of the user's parameter groups, before ZeRO-3 or expert parallelism divides it.
struct ParameterGroup {
    /// A dict: lr, betas and the rest, without `params`.
    py::Value hyperparameters = py::makeDict();
    /// Indices into Layout::tensors, in the optimizer's order.
    std::vector<std::size_t> members;
    /// Adam's step as stored, which some producers count from 1.
    std::optional<Index> step;
};

/// What the files prove about the optimizer's groups: their members in order, their members alone, or nothing.
SHARDSCOPE_ENUM(GroupEvidence, Order, Members, None);

/// State that is no tensor.
struct TrainingState {
    std::optional<Index> step;
    std::vector<ParameterGroup> groups;
    GroupEvidence groupEvidence = GroupEvidence::Order;
    std::optional<double> lossScale;
    /// DeepSpeed's scaler object, or None.
    py::Value lossScaler;
    /// The scheduler's state dict, or None.
    py::Value scheduler;
    /// A dict of everything else at the top level: the user's own keys, counters, `ds_config`, `args`.
    py::Value other = py::makeDict();
    /// Entries of the model's state dict that are no tensors, such as `_extra_state`.
    py::Items moduleExtras;
};

/// Findings that do not keep a checkpoint from being whole, but that a conversion must not pass over.
namespace finding {
/// Weights, or optimizer state, that the files hold or name and the layout does not.
inline constexpr std::string_view unreadWeights = "unread_weights";
inline constexpr std::string_view unreadState = "unread_state";
inline constexpr std::string_view missingRule = "missing_rule";
/// An error that leaves the weights in training precision intact.
inline constexpr std::string_view missingOptimizer = "missing_optimizer";
/// Errors of a trainer's folder that leave the shards intact.
inline constexpr std::string_view unfinishedSave = "unfinished_save";
inline constexpr std::string_view missingResumeState = "missing_resume_state";
/// The weights that a trainer exported beside its shards are unusable, although the shards are not.
inline constexpr std::string_view damagedModelCopy = "damaged_model_copy";
inline constexpr std::string_view newerCheckpoint = "newer_checkpoint";
} // namespace finding

inline constexpr Index maxTensors = 10'000'000;

/// What only one format's reader and writer share.
struct FormatDetails {
    virtual ~FormatDetails() = default;
};

SHARDSCOPE_ENUM(TrainerKind, Trainer, Accelerate);

/// The folder that a trainer saved around the checkpoint, and resumes from.
struct TrainerFolder {
    TrainerKind kind = TrainerKind::Trainer;
    Location location;
    /// What trainer_state.json holds, if there is one.
    Json progress;
};

/// A file or folder that belongs to the checkpoint, and that its format does not read.
struct Companion {
    std::string name;
    Location location;
    /// It lies among the shards of a tag folder, rather than in the folder around that.
    bool liesInTag = false;
};

struct Layout {
    /// A name from the registry of formats: "deepspeed", "universal", "dcp", "ort", "safetensors", "torch".
    std::string format;
    /// For people: "ZeRO-2, bf16".
    std::string flavour;
    /// "DeepSpeed 0.19.6", if recorded.
    std::string producer;
    /// The folder that holds the files, and its name if the format has tags.
    Location folder;
    std::string tag;
    Topology topology;
    std::vector<File> files;
    /// In the model's order, where the format keeps it.
    std::vector<Tensor> tensors;
    TrainingState state;
    std::optional<TrainerFolder> trainer;
    std::vector<Companion> companions;
    std::vector<Finding> findings;
    std::shared_ptr<const FormatDetails> details;
    /// It was opened with these split rules of the user's, as JSON text.
    std::string rules;

    /// No finding is an error. Only a whole checkpoint can be converted.
    bool whole() const;
    /// By name or alias, in linear time; see TensorsByName for many look-ups.
    const Tensor* find(std::string_view name) const;
    /// Gives what a user names to open it again: the trainer's folder, the lone file, or the folder of the shards.
    Location location() const;
    /// Where the piece starts in its file; its record must be known.
    Index byteOffsetOf(const Address& address, DType dtype) const;
};

} // namespace shardscope
