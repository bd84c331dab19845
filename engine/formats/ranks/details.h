#pragma once

// What the reader learns about the job that saved the files, so that the writer can save as that job would.

#include "engine/formats/ranks/file_series.h"
#include "engine/formats/ranks/rank_value.h"

#include <unordered_map>

namespace shardscope::ranks {

/// FSDP1 joins the parameters of each module that it wraps, in this order.
using FlatUnit = std::vector<std::string>;

/// One of the optimizer's parameters.
struct StateEntry {
    /// This is its position or its name.
    py::Value key;
    /// A flat parameter stands for several tensors.
    std::vector<std::string> tensors;
    /// This is how its state is sharded, if it has any.
    std::optional<Sharding> sharding;
    std::size_t group = 0;
    /// Nameless state may get a name later, and keeps this place among its group's members.
    std::optional<std::size_t> member;
};

struct OptimizerForm {
    /// The state is shaped and sharded like the parameters, or belongs to FSDP1's flat parameters. With
    /// `use_orig_params`, each parameter has state for the piece of it that is in the rank's share of the flat one.
    enum class Kind : std::uint8_t { Shaped, Flat, Pieces } kind = Kind::Shaped;
    /// This is the list `param_groups`, and None if there is no state that can be written again.
    py::Value groups;
    std::vector<StateEntry> entries;
    /// Pieces start at multiples of one of these numbers of elements in the flat parameter.
    std::vector<Index> alignments;
};

struct Details : FormatDetails {
    SavedSeries series;
    /// This is the first rank's state dict. Its file has it under `modelKey`, or at the top if that is empty.
    py::Value stateDict;
    std::string modelKey;
    /// The optimizer is under this key of the model's files, unless it has files of its own.
    std::string optimizerKey;
    /// Each rank has the rest of its model file here, and its file of extra state.
    py::List rests;
    py::List extraStates;

    std::unordered_map<std::string, Sharding> shardings;
    /// This value lies on the mesh with the most dimensions. It shows how the job's PyTorch pickles such a value.
    py::Value sample;
    Sharding widest;
    /// The version is 0 for copies of a model that is not sharded.
    int fsdpVersion = 0;
    std::vector<FlatUnit> units;
    OptimizerForm optimizer;

    /// Only plain tensor-parallel slices have these: the settings that their split rules see, and Llama's params.json.
    py::Value ruleSettings;
    Json params;
};

/// Gives the state dict in a rank's file, and sets the key that it is under.
py::Value stateDictIn(const py::Value& root, std::string& key);

// These read DTensors, ShardedTensors and copies of a model, and then plain tensor-parallel slices.
void readSharded(LayoutBuilder& builder, Details& details, const py::Value& firstRoot);
void readSlices(LayoutBuilder& builder, Details& details, const py::Value& firstRoot);

void writeSharded(TargetBuilder& builder);
void writeSlices(TargetBuilder& builder);

} // namespace shardscope::ranks
