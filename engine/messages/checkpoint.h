#pragma once

// These requests and replies look at and convert one checkpoint.

#include "engine/messages/edits.h"
#include "engine/messages/mapped_tensors.h"
#include "engine/messages/slurm_options.h"
#include "engine/support/finding.h"
#include "engine/support/topology.h"

namespace shardscope {

/// A small JSON document that a request brings along: a file on the machine that serves it, or else the text itself.
struct Attachment {
    Attachment() = default;
    /// On the command line and in `serve`'s frames it is one string, which is the text if it starts with a brace.
    Attachment(const std::string& spelling);
    template <std::convertible_to<std::string> Text>
    Attachment(const Text& spelling) : Attachment(std::string(spelling)) {}

    std::string file;
    std::string text;

    const std::string& spelling() const { return text.empty() ? file : text; }
    operator std::string() const { return spelling(); }
    bool empty() const { return spelling().empty(); }
    /// Gives the text, and refuses a file that holds no JSON.
    std::string read() const;
    bool operator==(const Attachment&) const = default;
};

/// It stands for the checkpoint that a run of this config would save, in the requests that read no values.
struct PlannedRun {
    Json config;
    int ranks = 1;
    SHARDSCOPE_FIELDS(config, ranks)
    bool operator==(const PlannedRun&) const = default;
};

/// Names a checkpoint on the machine that serves the request.
struct CheckpointRef {
    std::string path;
    /// These hold more files of the same checkpoint, as on node-local disks.
    std::vector<std::string> otherFolders;
    /// These are split rules, and the parameter names of each optimizer group.
    Attachment rules;
    Attachment names;
    /// With this, `path` is only a title.
    std::optional<PlannedRun> plannedRun;
    /// This is the model's config.json or its folder, where none lies beside the checkpoint.
    std::string model;
    /// This checkpoint supplies the frozen weights that were not saved.
    std::string base;
    /// The checkpoint is read as these edits leave it. They name the inputs that they take values from.
    std::vector<Edit> edits;
    std::vector<EditInput> inputs;
    SHARDSCOPE_FIELDS(path, otherFolders, rules, names, plannedRun, model, base, edits, inputs)
    CheckpointRef unedited() const;
    bool operator==(const CheckpointRef&) const = default;
};

struct RoleInfo {
    std::string role;
    std::string dtype;
    /// The bytes are those of one replica, without padding.
    Index bytes = 0;
    Index replicas = 1;
    SHARDSCOPE_FIELDS(role, dtype, bytes, replicas)
};

struct TensorInfo {
    std::string name;
    /// The kind is "trainable", "frozen", "buffer", "nameless" or "unknown".
    std::string kind;
    std::vector<Index> shape;
    std::vector<std::string> aliases;
    std::optional<int> group;
    std::vector<RoleInfo> roles;
    /// `merge` takes the weights from this role.
    std::string source;
    /// An edit that is not written yet has changed it.
    bool edited = false;
    SHARDSCOPE_FIELDS(name, kind, shape, aliases, group, roles, source, edited)
};

struct RoleBytes {
    std::string role;
    Index bytes = 0;
    SHARDSCOPE_FIELDS(role, bytes)
};

struct GroupInfo {
    Index tensors = 0;
    Index elements = 0;
    std::optional<Index> step;
    Json hyperparameters;
    SHARDSCOPE_FIELDS(tensors, elements, step, hyperparameters)
};

struct InspectReply {
    std::string path;
    std::string format;
    std::string flavour;
    std::string producer;
    std::optional<Index> step;
    Topology topology;
    bool whole = false;
    Index fileCount = 0;
    Index tensorCount = 0;
    Index parameters = 0;
    Index storedBytes = 0;
    /// These count every replica.
    std::vector<RoleBytes> bytesByRole;
    Index paddingBytes = 0;
    /// These bytes were saved because a small view keeps its entire storage, or are state that is no part of the model.
    Index unusedBytes = 0;
    std::optional<double> lossScale;
    std::vector<GroupInfo> groups;
    /// The state holds the scheduler, the loss scaler and the user's own keys.
    Json state;
    std::vector<Finding> findings;
    /// Only the page that was asked for is listed.
    std::vector<TensorInfo> tensors;
    /// The family is empty unless a config.json names one that Shardscope knows.
    std::string family;
    /// These edits made the checkpoint, as an edits file has them. Each that is not written yet has a line of changes.
    Json::Array edits;
    std::vector<std::string> changes;
    SHARDSCOPE_FIELDS(path, format, flavour, producer, step, topology, whole, fileCount, tensorCount, parameters,
                      storedBytes, bytesByRole, paddingBytes, unusedBytes, lossScale, groups, state, findings, tensors,
                      family, edits, changes)
};

struct InspectRequest {
    static constexpr std::string_view operation = "inspect";
    using Reply = InspectReply;
    CheckpointRef checkpoint;
    Index firstTensor = 0;
    std::optional<Index> tensorLimit;
    SHARDSCOPE_FIELDS(checkpoint, firstTensor, tensorLimit)
};

/// What to do when replicas that should be equal are not.
SHARDSCOPE_ENUM(ReplicaChoice, Stop, First, Mean);

/// What `merge` and `reshape` share.
struct WriteOptions {
    bool dryRun = false;
    bool force = false;
    bool sync = true;
    bool allowLoss = false;
    ReplicaChoice replicas = ReplicaChoice::Stop;
    /// The buffers may take this many bytes.
    std::optional<Index> memory;
    /// With any of these, copies of the program share the writing. By default each host or node runs one.
    std::optional<int> ranks;
    std::string hostfile;
    std::optional<SlurmOptions> slurm;
    SHARDSCOPE_FIELDS(dryRun, force, sync, allowLoss, replicas, memory, ranks, hostfile, slurm)
};

struct OutputFile {
    std::string name;
    Index bytes = 0;
    SHARDSCOPE_FIELDS(name, bytes)
};

struct ConversionReply {
    std::string source;
    std::string destination;
    std::string format;
    Topology topology;
    bool written = false;
    std::vector<OutputFile> files;
    Index diskBytes = 0;
    Index memoryBytes = 0;
    /// The run that loads the output must have these settings.
    std::vector<std::string> settings;
    /// These weights, masters or moments are dropped, so writing needs `allow_loss`.
    std::vector<std::string> losses;
    std::vector<std::string> warnings;
    /// Only a dry run returns obstacles, such as an unproven order or an existing destination. They stop a real one.
    std::vector<Finding> obstacles;
    double seconds = 0;
    /// This many processes write, each with `memory_bytes`.
    int ranks = 1;
    /// Each edit says what it changes.
    std::vector<std::string> changes;
    /// This is empty unless the output has the names of another framework.
    std::vector<MappedTensors> mapping;
    SHARDSCOPE_FIELDS(source, destination, format, topology, written, files, diskBytes, memoryBytes, settings, losses,
                      warnings, obstacles, seconds, ranks, changes, mapping)
};

struct MergeRequest {
    static constexpr std::string_view operation = "merge";
    using Reply = ConversionReply;
    CheckpointRef source;
    /// The destination is x.safetensors, x.pt, or a folder for Hugging Face shards.
    std::string destination;
    bool optimizer = false;
    /// Floating tensors get this type, which is fp32 by default.
    std::string dtype;
    std::optional<Index> maxShardSize;
    bool trainableOnly = false;
    bool dropTied = false;
    WriteOptions write;
    SHARDSCOPE_FIELDS(source, destination, optimizer, dtype, maxShardSize, trainableOnly, dropTied, write)
};

/// `edit` reshapes to this format: the source's own, even if that is one of full tensors.
inline constexpr std::string_view sameFormat = "same";

/// What is not given stays as in the source.
struct ReshapeRequest {
    static constexpr std::string_view operation = "reshape";
    using Reply = ConversionReply;
    CheckpointRef source;
    std::string destination;
    /// The format is one of those that a FormatsRequest lists, such as "deepspeed" or "dcp".
    std::string format;
    std::optional<int> dp;
    std::optional<int> tp;
    std::optional<int> pp;
    std::optional<int> ep;
    std::optional<int> zeroStage;
    std::optional<Index> subGroupSize;
    std::optional<Index> maxGroupSize;
    std::string partition;
    WriteOptions write;
    /// The loading run saved this checkpoint. It gives the parameter groups, and all that the request leaves open.
    std::string like;
    /// The loading run trains in this precision: "fp32", "bf16" or "fp16".
    std::string precision;
    /// Under MiCS, this many of the data-parallel ranks share one copy of the ZeRO-3 state.
    std::optional<int> micsShardSize;
    /// The loading run does without the source's MiCS, ZeRO++ and AutoEP.
    bool plain = false;
    /// The loading run of Megatron has these layers: "transformer_engine" or "local".
    std::string transformerImpl;
    /// Megatron's tensors keep their names in another trainer's format.
    bool keepNames = false;
    SHARDSCOPE_FIELDS(source, destination, format, dp, tp, pp, ep, zeroStage, subGroupSize, maxGroupSize, partition,
                      write, like, precision, micsShardSize, plain, transformerImpl, keepNames)
};

/// It holds exactly one of the two requests.
struct Conversion {
    std::optional<MergeRequest> merge;
    std::optional<ReshapeRequest> reshape;
    SHARDSCOPE_FIELDS(merge, reshape)

    /// Calls `action` with whichever it is.
    template <class Action>
    auto visit(Action action) const {
        if (merge.has_value() == reshape.has_value())
            refuse("a conversion has either \"merge\" or \"reshape\"");
        return merge ? action(*merge) : action(*reshape);
    }
    WriteOptions write() const {
        return visit([](const auto& request) { return request.write; });
    }
    std::string destination() const {
        return visit([](const auto& request) { return request.destination; });
    }
    CheckpointRef source() const {
        return visit([](const auto& request) { return request.source; });
    }
};

/// What a format that `reshape` writes can hold. The checks of a request and the window's form follow from it.
struct WritableFormat {
    std::string name;
    std::string title;
    /// These are the keys of a ReshapeRequest that have a meaning for it, such as "tp" and "zero_stage".
    std::vector<std::string> options;
    SHARDSCOPE_FIELDS(name, title, options)
};

struct FormatsReply {
    std::vector<WritableFormat> formats;
    /// A server that sends 0 would pass over a checkpoint's edits, as it does over any key that it does not know.
    int editsVersion = 0;
    SHARDSCOPE_FIELDS(formats, editsVersion)
};

struct FormatsRequest {
    static constexpr std::string_view operation = "formats";
    using Reply = FormatsReply;
    SHARDSCOPE_FIELDS()
};

struct RuleTemplateReply {
    /// This rule file has an entry for every kind of tensor. Its `split` is "?" where no rule is known.
    std::string rules;
    bool complete = false;
    SHARDSCOPE_FIELDS(rules, complete)
};

struct RuleTemplateRequest {
    static constexpr std::string_view operation = "rule_template";
    using Reply = RuleTemplateReply;
    CheckpointRef checkpoint;
    SHARDSCOPE_FIELDS(checkpoint)
};

} // namespace shardscope
