#pragma once

#include "engine/conversion/edits/apply.h"
#include "engine/edits/operand.h"

#include <unordered_map>

namespace shardscope::editing {

/// Another checkpoint's tensors, which can be read through the edited layout.
class Supplier {
public:
    Supplier(std::string name, std::vector<Tensor> tensors, TrainingState state);

    const std::string name;
    const std::vector<Tensor> tensors;
    const TrainingState state;

    /// Finds a tensor by name or alias, whichever wrappers the two runs had around the model.
    const Tensor* find(const std::string& tensorName) const;
    /// Refuses an input that lacks the tensor's weights, or has them in another shape.
    const Tensor& counterpartOf(const Tensor& ours) const;

private:
    std::unordered_map<std::string, const Tensor*> m_byName;
};

/// Holds the layout while it is edited, and does what several kinds of edit share.
class Editor {
public:
    Editor(Layout stored, const CheckpointRef& checkpoint, const InputOpener& open, bool hasOwnSteps);

    Layout layout;
    const CheckpointRef& checkpoint;
    /// The output's optimizer counts steps for each parameter.
    const bool hasOwnSteps;
    /// The stored moments are averages over this many steps.
    std::optional<Index> storedStep;

    PendingEdits& pending() { return *layout.edits; }
    const Supplier& input(const std::string& name);
    /// Returns null if the edit names no input.
    const Supplier* inputOf(const Edit& edit);

    /// Lists the tensors that match by name or alias, in the layout's order. Refuses a glob that matches nothing.
    std::vector<Tensor*> select(const std::vector<std::string>& globs);
    /// Refuses to compute with quantized weights.
    void requirePlainValues(const std::vector<Tensor*>& tensors) const;

    /// Gives the tensor this content in place of its own one of that role.
    void replace(Tensor& tensor, std::string_view role, const Operand& values);
    /// Makes these values the master if there is one, and the weight that rounded.
    void setWeights(Tensor& tensor, const Operand& values);
    /// Makes the weight its master rounded, in a tensor that has both.
    void roundMaster(Tensor& tensor);
    /// Records that a new tensor has joined a group, in a place that no file proves.
    void openOrder();
    /// Accounts for the stored values of a tensor that is about to go, or to be replaced.
    void release(const Tensor& tensor);
    /// Removes the tensors, and their places in the groups.
    void remove(const std::function<bool(const Tensor&)>& isGone);
    /// State that was saved by position cannot follow a change of its weight, and becomes a named loss.
    void giveUpNamelessState();

    /// Records the line that says what an edit changes, and appends the tensors' names to it.
    void tell(const std::string& change, const std::vector<Tensor*>& tensors = {});
    void warn(std::string message, std::string_view code = "edited");

private:
    const InputOpener& m_open;
    std::map<std::string, Supplier> m_inputs;
};

/// Matches names against globs, and remembers which globs have matched.
class Globs {
public:
    explicit Globs(const std::vector<std::string>& globs);
    bool match(const std::string& name);
    /// Tries the name and every alias.
    bool match(const Tensor& tensor);
    /// Refuses a glob that has matched nothing, and suggests one of the tensors.
    void requireAllMatched(const std::vector<Tensor>& tensors) const;

private:
    /// A repair lists thousands of exact names, which need no search.
    std::map<std::string, bool> m_exact;
    std::vector<std::pair<std::string, bool>> m_wild;
};

std::vector<std::string> namesOf(const Tensor& tensor);
Operand operandOf(const Tensor& tensor, std::string_view role);
Operand bestWeightsOf(const Tensor& tensor);
bool hasMoments(const Tensor& tensor);
/// Refuses a tensor whose tensor-parallel slices no rule joins.
void requireKnownSplit(const Tensor& tensor);

/// Passes every dict of the scheduler's state and of the user's own keys through `change`, the inner ones first.
void changeSavedDicts(Layout& layout, const std::function<py::Value(const py::Value&)>& change);
/// Sets `vocab_size` in the model's config.
void setVocabularySize(Editor& editor, Index size);

// Each of these carries out one kind of edit.
void average(Editor& editor, const Edit& edit);
void take(Editor& editor, const Edit& edit);
void resetOptimizer(Editor& editor, const Edit& edit);
void set(Editor& editor, const Edit& edit);
void rename(Editor& editor, const Edit& edit);
void drop(Editor& editor, const Edit& edit);
void resizeVocabulary(Editor& editor, const Edit& edit);
void foldLora(Editor& editor, const Edit& edit);
void slice(Editor& editor, const Edit& edit);
void transpose(Editor& editor, const Edit& edit);
void reshape(Editor& editor, const Edit& edit);
void concatenate(Editor& editor, const Edit& edit);
void splitTensors(Editor& editor, const Edit& edit);
void stack(Editor& editor, const Edit& edit);
void unstack(Editor& editor, const Edit& edit);
void order(Editor& editor, const Edit& edit);
void repairWeights(Editor& editor, const Edit& edit);
void repairMoments(Editor& editor, const Edit& edit);
void roundMasters(Editor& editor, const Edit& edit);
void joinReplicas(Editor& editor, const Edit& edit);
void rebuildShards(Editor& editor, const Edit& edit);

} // namespace shardscope::editing
