#pragma once

// Several formats embed PyTorch's state dicts of modules and optimizers.

#include "engine/formats/common/layout_builder.h"

namespace shardscope {

using NamedValues = std::vector<std::pair<std::string, py::Value>>;
/// The parameter names of each optimizer group.
using GroupNames = std::vector<std::vector<std::string>>;

/// Nested dicts and lists that hold tensors give dotted names.
NamedValues flattenStateDict(const py::Value& dict, const std::string& prefix = {});
bool holdsTensor(const py::Value& value);
/// Tells whether trainers save the state of a random generator under this key.
bool namesRandomState(std::string_view key);

/// Adds tensors as weights; entries that are the very same view are tied. An object in a tensor's place is a finding.
void addWeights(LayoutBuilder& builder, TensorTable& table, FileId file, const NamedValues& entries);

/// Parses the text of `--names`: a list of names, a list of such lists, or an object with the latter as "groups".
GroupNames parseGroupNames(std::string_view text);

bool isOptimizerStateDict(const py::Value& value);
/// Returns the integer in a `step`, which may be a tensor.
std::optional<Index> stepOf(const py::Value& value);
/// These are the usual keys for the training step. trainingStepOf() reads the first that the root has.
inline constexpr std::string_view stepKeys[] = {"global_steps", "global_step", "step", "iteration", "iter_num"};
std::optional<Index> trainingStepOf(const py::Value& root);

/// An optimizer's state dict with full parameters, and the masters that a mixed-precision wrapper keeps beside it.
struct UnshardedOptimizer {
    FileId file = 0;
    py::Value stateDict;
    /// Each group has one flat tensor, or a list of tensors. Without a wrapper this is None.
    py::Value masters;
    /// The names are empty unless the checkpoint or the user gives them.
    GroupNames names;
    /// The state may belong to these parameters.
    NamedValues module;
    /// The label keeps the nameless state of several ranks apart.
    std::string label;
};

struct NamedGroup {
    py::Value hyperparameters;
    std::optional<Index> step;
    std::vector<std::string> members;
};

/// Attaches the state to the table's tensors where their names are given or provable, and otherwise adds it as
/// nameless tensors.
std::vector<NamedGroup> addOptimizerState(LayoutBuilder& builder, TensorTable& table,
                                          const UnshardedOptimizer& optimizer);
void addGroups(LayoutBuilder& builder, const std::vector<NamedGroup>& groups);

} // namespace shardscope
