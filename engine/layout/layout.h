#pragma once

// Every checkpoint is the same thing: logical tensors, cut into pieces, stored at byte ranges.

#include "engine/containers/python_value.h"
#include "engine/containers/record.h"
#include "engine/messages/mapped_tensors.h"
#include "engine/shapes/placement.h"
#include "engine/support/finding.h"
#include "engine/support/topology.h"

#include <set>

namespace shardscope {

/// What a tensor's values are for. Other optimizer state keeps the optimizer's own key, such as "momentum_buffer".
namespace role {
/// A weight is the model's own parameter or buffer, in training precision.
inline constexpr std::string_view weight = "weight";
inline constexpr std::string_view master = "master";
inline constexpr std::string_view expAvg = "exp_avg";
inline constexpr std::string_view expAvgSq = "exp_avg_sq";
/// These belong to 1-bit optimizers. Worker errors have one replica per rank, and the replicas differ.
inline constexpr std::string_view workerError = "worker_error";
inline constexpr std::string_view serverError = "server_error";
inline constexpr std::string_view mask = "exp_avg_mask";

inline bool isCompressionState(std::string_view name) {
    return name == workerError || name == serverError || name == mask;
}
/// A moment is optimizer state that training cannot resume without.
inline bool isMoment(std::string_view name) {
    return name != weight && name != master && !isCompressionState(name);
}
} // namespace role

SHARDSCOPE_ENUM(FileStatus, Ok, Missing, Damaged, Stray);

struct File {
    /// The name is relative to the checkpoint's folder.
    std::string name;
    Location location;
    FileStatus status = FileStatus::Ok;
    /// This rank wrote the file. Ranks are numbered as by Topology::rankOf.
    int rank = 0;
    /// The stamp is taken when the file is opened. A target's stamp has only the size.
    FileStamp stamp;
    std::vector<Record> records;
    /// An export of the weights needs nothing in it, and so goes on if it is damaged.
    bool onlyForResuming = false;
    /// It belongs to another checkpoint, which supplies values: the base model, or an input of an edit.
    bool isBorrowed = false;
};

struct Part {
    SlicePtr slice;
    Placement placement;
    /// A target's part can keep this one replica of the source, instead of their combined value.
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

/// Axis cuts the tensor. The next three give every rank a full copy. Unknown ones are kept as the ranks' stacked
/// slices.
SHARDSCOPE_ENUM(SplitKind, Axis, Replicated, Average, Sum, Unknown);

/// How tensor parallelism divides a tensor.
struct Split {
    SplitKind kind = SplitKind::Unknown;
    int axis = 0;
    /// Fused parts along the axis have these relative sizes, and each is cut by itself. A single part is not listed.
    std::vector<Index> parts;
    /// A vocabulary's rows are padded before they are cut.
    bool vocabulary = false;
    /// These record what each of the source's ranks holds, and its shape there, so that the same degree keeps them.
    std::vector<SlicePtr> slices;
    std::vector<Shape> shapes;
};

struct Tensor {
    /// The name is the model's own, with global layer and expert numbers.
    std::string name;
    TensorKind kind = TensorKind::Unknown;
    /// The shape excludes padding.
    Shape shape;
    /// Only a tied weight has aliases.
    std::vector<std::string> aliases;
    /// This indexes TrainingState::groups.
    std::optional<int> group;
    std::vector<Content> contents;
    /// This dict holds the optimizer's state that is not shaped like the parameter, such as `step`. It may be None.
    py::Value scalars;
    /// The split is null unless the source is tensor-parallel, or says how it would be.
    std::shared_ptr<const Split> split;
    /// This records the precision of training, where no weight is stored in it.
    std::optional<DType> precision;

    const Content* find(std::string_view role) const;
    /// Returns the master if there is one, and else the weight. Moments without a weight give null.
    const Content* bestWeights() const;
    /// Returns the type that the model holds the tensor in.
    DType weightType() const;
    /// Finds the content, or appends it.
    Content& content(std::string_view role, DType dtype);
};

/// One of the user's parameter groups, before ZeRO-3 or expert parallelism divides it.
struct ParameterGroup {
    /// This dict holds lr, betas and the rest, without `params`.
    py::Value hyperparameters = py::makeDict();
    /// The members index Layout::tensors, in the optimizer's order.
    std::vector<std::size_t> members;
    /// Adam's step is kept as stored, although some producers count it from 1.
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
    /// This is DeepSpeed's scaler object, or None.
    py::Value lossScaler;
    /// This is the scheduler's state dict, or None.
    py::Value scheduler;
    /// This dict holds everything else at the top level: the user's own keys, counters, `ds_config` and `args`.
    py::Value other = py::makeDict();
    /// These entries of the model's state dict are no tensors, such as `_extra_state`.
    py::Items moduleExtras;
};

/// These findings do not keep a checkpoint from being whole, but a conversion must not pass over them.
namespace finding {
/// The files hold or name weights, or optimizer state, that the layout does not.
inline constexpr std::string_view unreadWeights = "unread_weights";
inline constexpr std::string_view unreadState = "unread_state";
inline constexpr std::string_view missingRule = "missing_rule";
/// This error leaves the weights in training precision intact.
inline constexpr std::string_view missingOptimizer = "missing_optimizer";
/// These errors of a trainer's folder leave the shards intact.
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

struct Model;

SHARDSCOPE_ENUM(TrainerKind, Trainer, Accelerate, Lightning, Verl);

/// The folder that a trainer saved around the checkpoint, and resumes from.
struct TrainerFolder {
    TrainerKind kind = TrainerKind::Trainer;
    Location location;
    /// This holds trainer_state.json, if there is one.
    Json progress;
    /// A trainer that saves several models numbers them from 0.
    int modelNumber = 0;
};

/// A file or folder that belongs to the checkpoint, and that its format does not read.
struct Companion {
    std::string name;
    Location location;
    /// It lies among the shards of a tag folder, rather than in the folder around that.
    bool liesInTag = false;
};

struct Layout;

/// What the edits did that have not been written yet.
struct PendingEdits {
    /// Each edit says what it changes in one line.
    std::vector<std::string> changes;
    /// The edits gave these tensors other values or names.
    std::set<std::string> tensors;
    /// The masters and weights that these tensors had before need not agree, as an edit has replaced one of them.
    std::set<std::string> reconciled;
    /// The loading run must have these settings.
    std::vector<std::string> requirements;
    /// These hyperparameters, such as "lr=1e-5", are for groups that have none yet.
    std::vector<std::string> hyperparameters;
    /// The edits take values from these checkpoints, by name.
    std::map<std::string, std::shared_ptr<const Layout>> inputs;
    /// A copy of the model beside the shards is out of date.
    bool changesModel = false;
    /// Rules that go by names and shapes no longer apply.
    bool changesStructure = false;
    /// The edits have left the order of the parameters open.
    bool opensOrder = false;
    bool foldsAdapter = false;
};

struct Layout {
    /// The format has its name from the registry, such as "deepspeed", "dcp" or "safetensors".
    std::string format;
    /// The flavour is for people to read, as in "ZeRO-2, bf16".
    std::string flavour;
    /// The producer reads like "DeepSpeed 0.19.6", if the files record it.
    std::string producer;
    /// The folder holds the files. The tag is its name, if the format has tags.
    Location folder;
    std::string tag;
    Topology topology;
    std::vector<File> files;
    /// The tensors are in the model's order, where the format keeps it.
    std::vector<Tensor> tensors;
    TrainingState state;
    std::optional<TrainerFolder> trainer;
    std::vector<Companion> companions;
    std::vector<Finding> findings;
    std::shared_ptr<const FormatDetails> details;
    /// It was opened with these split rules of the user's, as JSON text.
    std::string rules;
    /// The model is null unless a config.json lies beside the checkpoint, or the user gave one.
    std::shared_ptr<const Model> model;
    /// If a trainer saved several models in one folder, this file or folder names this one, as "critic" does.
    Location entry;
    /// The trainer's folder opens as its first model, and these are the others.
    std::vector<std::shared_ptr<const Layout>> otherModels;
    /// These edits made the checkpoint, in the form of an edits file. Those that are pending come last.
    Json::Array history;
    std::optional<PendingEdits> edits;
    /// This is empty unless the tensors have been given the names of another framework than the files have.
    std::vector<MappedTensors> mapping;

    /// A checkpoint is whole if no finding is an error. Only a whole one can be converted.
    bool whole() const;
    /// Finds a tensor by name or alias, in linear time. TensorsByName is faster for many look-ups.
    const Tensor* find(std::string_view name) const;
    /// Gives what a user names to open it again: the trainer's folder, the lone file, or the folder of the shards.
    Location location() const;
    /// Returns where the piece starts in its file. Its record must be known.
    Index byteOffsetOf(const Address& address, DType dtype) const;
};

/// Tells whether any of its files is in a distant store.
bool isDistant(const Layout& layout);
/// Works like parallelFor(), for work that mostly waits for the layout's files, and so has more threads than cores.
void forEachFile(const Layout& layout, Index count, const std::function<void(Index item)>& work);

} // namespace shardscope
