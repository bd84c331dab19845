// These edits take values from other checkpoints.

#include "engine/conversion/edits/moments.h"
#include "engine/edits/arithmetic.h"
#include "engine/edits/rearrange.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/state_dict.h"
#include "engine/layout/layout_index.h"
#include "engine/models/model_form.h"
#include "engine/support/text.h"

#include <numeric>
#include <unordered_set>

namespace shardscope::editing {
namespace {

bool isTrained(const Tensor& tensor) {
    return tensor.kind == TensorKind::Trainable || tensor.kind == TensorKind::Unknown;
}

std::vector<double> weightsOfAverage(const Edit& edit) {
    const std::size_t count = edit.from.size() + 1;
    const std::vector<double> weights = edit.weights.empty() ? std::vector(count, 1.0) : edit.weights;
    if (weights.size() != count)
        refuse("{} need as many weights, and {} are given", counted(static_cast<Index>(count), "checkpoint"),
               weights.size());
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    if (!std::isnormal(sum) || std::ranges::any_of(weights, [](double weight) { return weight < 0; }))
        refuse("the weights cannot be negative, and their sum must be a positive number");
    return weights;
}

/// A checkpoint that holds a tied weight as separate copies gets them compared while it is read.
Operand weightsIn(const Supplier& input, const Tensor& ours, std::unordered_set<const Tensor*>& used) {
    const Tensor& counterpart = input.counterpartOf(ours);
    used.insert(&counterpart);
    Tensor theirs = counterpart;
    for (const std::string& name : namesOf(ours)) {
        if (const Tensor* copy = input.find(name); copy && copy->bestWeights() && used.insert(copy).second) {
            if (theirs.find(role::master))
                refuse("{} is tied to {}, and {} trains them apart", name, ours.name, input.name);
            addTiedCopy(theirs, *copy);
        }
    }
    return bestWeightsOf(theirs);
}

/// `save_pretrained` gives each expert a tensor, and a run has them in one.
void matchFormOfInputs(Editor& editor, const Edit& edit) {
    const auto hasAllNames = [&](const std::string& name) {
        const Supplier& input = editor.input(name);
        return std::ranges::all_of(editor.layout.tensors, [&](const Tensor& t) { return input.find(t.name); });
    };
    if (!std::ranges::all_of(edit.from, hasAllNames) && isSavedModel(editor.layout) &&
        !std::ranges::any_of(editor.pending().inputs, [](const auto& input) { return isSavedModel(*input.second); }))
        editor.layout = inMemoryForm(std::move(editor.layout));
}

std::optional<Index> optimizerStepOf(const Tensor& tensor, const TrainingState& state) {
    const std::optional<Index> own = stepOf(tensor.scalars["step"]);
    return own ? own : tensor.group ? state.groups[*tensor.group].step : std::nullopt;
}

/// Adam divides the variance by a correction that grows with the step, and an early one relies on that.
void noteEarlyMoments(Editor& editor, const Tensor& ours, const Tensor& theirs, const Supplier& input) {
    const py::Value& betas = editor.layout.state.groups[*ours.group].hyperparameters["betas"];
    const std::optional<Index> now = optimizerStepOf(ours, editor.layout.state);
    const std::optional<Index> then = optimizerStepOf(theirs, input.state);
    if (!now || !then || !betas.isSequence() || betas.elements().empty())
        return;
    const double beta = py::scalarOf(betas.elements().back()).value_or(0);
    if (1 - std::pow(beta, *now) > 4 * (1 - std::pow(beta, *then)))
        editor.warn(fmt::format("the moments from {} are of step {}, and at step {} they give updates more than twice "
                                "as large; --reset-optimizer after --take avoids that",
                                input.name, *then, *now));
}

/// Returns false if the input lacks one of the tensor's moments.
bool takeMoments(Editor& editor, Tensor& ours, const Tensor& theirs, const Supplier& input) {
    std::vector<std::string> moments;
    for (const Content& content : ours.contents)
        if (role::isMoment(content.role))
            moments.push_back(content.role);
    if (!std::ranges::all_of(moments, [&](const std::string& moment) { return theirs.find(moment); }))
        return false;
    for (const std::string& moment : moments)
        editor.replace(ours, moment, roundedTo(operandOf(theirs, moment), ours.find(moment)->dtype));
    if (const std::optional<Index> step = optimizerStepOf(theirs, input.state); step && editor.hasOwnSteps)
        setOptimizerStep(ours, *step);
    else if (!moments.empty() && ours.group)
        noteEarlyMoments(editor, ours, theirs, input);
    return true;
}

/// A tensor that only the input has joins the group of the same number.
void graft(Editor& editor, const Tensor& theirs, const Supplier& input) {
    std::vector<ParameterGroup>& groups = editor.layout.state.groups;
    const bool joinsOptimizer = !groups.empty() && isTrained(theirs) && isFloating(theirs.weightType());
    if (joinsOptimizer && (!theirs.group || input.state.groups.size() != groups.size()))
        refuse("only {} has {}, and its optimizer does not say which of the {} that belongs to", input.name,
               theirs.name, counted(std::ssize(groups), "group"));
    Tensor& added = editor.layout.tensors.emplace_back(theirs);
    added.split = nullptr;
    added.contents.clear();
    added.group = joinsOptimizer ? theirs.group : std::nullopt;
    for (const Content& content : theirs.contents)
        if (role::isMoment(content.role) ? joinsOptimizer : !role::isCompressionState(content.role))
            editor.replace(added, content.role, reshaped({theirs, content}, theirs.shape));
    editor.pending().changesStructure = true;
    if (!joinsOptimizer)
        return;
    groups[*added.group].members.push_back(editor.layout.tensors.size() - 1);
    editor.openOrder();
}

} // namespace

void average(Editor& editor, const Edit& edit) {
    const std::vector<double> weights = weightsOfAverage(edit);
    const auto isNamelessMaster = [](const Tensor& t) {
        return t.kind == TensorKind::Nameless && t.find(role::master);
    };
    if (std::ranges::any_of(editor.layout.tensors, isNamelessMaster))
        editor.giveUpNamelessState();
    matchFormOfInputs(editor, edit);
    std::vector<Tensor*> tensors = editor.select({"*"});
    editor.requirePlainValues(tensors);
    std::erase_if(tensors, [](const Tensor* t) { return t->kind == TensorKind::Nameless || !t->bestWeights(); });
    std::map<std::string, std::unordered_set<const Tensor*>> used;
    Index averaged = 0;
    for (Tensor* tensor : tensors) {
        std::vector<Operand> operands;
        std::vector<double> shares;
        bool isInAll = true;
        for (std::size_t index = 0; index <= edit.from.size(); ++index) {
            const Supplier* input = index < edit.from.size() ? &editor.input(edit.from[index]) : nullptr;
            if (input && !isTrained(*tensor) && !input->find(tensor->name)) {
                isInAll = false;
                continue;
            }
            Operand operand = input ? weightsIn(*input, *tensor, used[edit.from[index]]) : bestWeightsOf(*tensor);
            if (weights[index] > 0) {
                operands.push_back(std::move(operand));
                shares.push_back(weights[index]);
            }
        }
        // Counters and indices have no mean, and stay those of the last checkpoint.
        if (const DType dtype = tensor->bestWeights()->dtype; isInAll && isFloating(dtype)) {
            editor.setWeights(*tensor, weightedMean(std::move(operands), std::move(shares), dtype));
            ++averaged;
        }
    }
    for (const std::string& name : edit.from)
        for (const Tensor& theirs : editor.input(name).tensors)
            if (isTrained(theirs) && theirs.bestWeights() && !used[name].contains(&theirs))
                refuse("{} has {}, and the last checkpoint does not", editor.input(name).name, theirs.name);
    if (std::ranges::any_of(tensors, [](const Tensor* t) { return adapterPartOf(t->name).has_value(); }))
        editor.warn("an adapter's two matrices are averaged each by itself, which suits steps of one run. For "
                    "adapters of different runs, fold each with --fold-lora first");
    editor.tell(
        fmt::format("average {} over {}", counted(averaged, "tensor"), counted(std::ssize(weights), "checkpoint")));
}

void take(Editor& editor, const Edit& edit) {
    const Supplier& input = *editor.inputOf(edit);
    editor.giveUpNamelessState();
    Globs globs(edit.tensors);
    std::unordered_set<const Tensor*> known;
    std::vector<std::size_t> positions;
    for (const Tensor& tensor : editor.layout.tensors) {
        for (const std::string& name : namesOf(tensor))
            known.insert(input.find(name));
        if (globs.match(tensor) && tensor.bestWeights())
            positions.push_back(&tensor - editor.layout.tensors.data());
    }
    const std::size_t ownCount = editor.layout.tensors.size();
    for (const Tensor& theirs : input.tensors)
        if (!known.contains(&theirs) && theirs.kind != TensorKind::Nameless && globs.match(theirs))
            graft(editor, theirs, input);
    globs.requireAllMatched(editor.layout.tensors);

    std::vector<Tensor*> tensors;
    std::vector<Tensor*> withoutMoments;
    for (const std::size_t position : positions)
        tensors.push_back(&editor.layout.tensors[position]);
    editor.requirePlainValues(tensors);
    for (Tensor* ours : tensors) {
        const Tensor& theirs = input.counterpartOf(*ours);
        const Operand values = bestWeightsOf(theirs);
        editor.setWeights(*ours, values.dtype() == ours->bestWeights()->dtype ? reshaped(values, ours->shape) : values);
        editor.pending().reconciled.insert(ours->name);
        if (!takeMoments(editor, *ours, theirs, input))
            withoutMoments.push_back(ours);
    }
    for (std::size_t position = ownCount; position < editor.layout.tensors.size(); ++position)
        tensors.push_back(&editor.layout.tensors[position]);
    if (!withoutMoments.empty())
        resetMoments(editor, withoutMoments);
    editor.tell(fmt::format("take {} from {}{}", counted(std::ssize(tensors), "tensor"), input.name,
                            withoutMoments.empty() ? "" : ", and reset the moments that it lacks"),
                tensors);
}

} // namespace shardscope::editing
