// These are the edits that the doctor proposes. None of them invents a weight.

#include "engine/conversion/edits/moments.h"
#include "engine/edits/arithmetic.h"
#include "engine/layout/replicas.h"
#include "engine/support/text.h"

namespace shardscope::editing {
namespace {

/// Refuses an edit that none of its tensors gives anything to do.
std::vector<Tensor*> selectThose(Editor& editor, const Edit& edit, std::string_view what,
                                 bool (*qualifies)(const Tensor&)) {
    std::vector<Tensor*> tensors = editor.select(edit.tensors);
    std::erase_if(tensors, [&](const Tensor* tensor) { return !qualifies(*tensor); });
    if (tensors.empty())
        refuse("no tensor that matches {} has {}", joinFirst(edit.tensors, 3), what);
    editor.requirePlainValues(tensors);
    return tensors;
}

std::optional<Moments> adamMomentsOf(const Tensor* tensor) {
    if (!tensor || !tensor->find(role::expAvg) || !tensor->find(role::expAvgSq))
        return std::nullopt;
    return Moments{operandOf(*tensor, role::expAvg), operandOf(*tensor, role::expAvgSq)};
}

bool canDiffer(const Content& content) {
    return hasEqualReplicas(content) && isFloating(content.dtype);
}

} // namespace

void repairWeights(Editor& editor, const Edit& edit) {
    const Supplier* input = editor.inputOf(edit);
    const std::vector<Tensor*> tensors = selectThose(editor, edit, "floating-point weights", [](const Tensor& t) {
        return t.bestWeights() && isFloating(t.bestWeights()->dtype);
    });
    for (Tensor* tensor : tensors) {
        std::vector candidates{bestWeightsOf(*tensor)};
        if (tensor->find(role::master) && tensor->find(role::weight))
            candidates.push_back(operandOf(*tensor, role::weight));
        if (input)
            candidates.push_back(bestWeightsOf(input->counterpartOf(*tensor)));
        editor.setWeights(*tensor, firstFinite(std::move(candidates)));
        editor.pending().reconciled.insert(tensor->name);
    }
    editor.tell(fmt::format("replace NaN and Inf in the weights of {} by the checkpoint's own other copy{}",
                            counted(std::ssize(tensors), "tensor"), input ? ", or else from " + input->name : ""),
                tensors);
}

void repairMoments(Editor& editor, const Edit& edit) {
    const Supplier* input = editor.inputOf(edit);
    const std::vector<Tensor*> tensors = selectThose(editor, edit, "moments", hasMoments);
    const FreshMoments fresh(editor, tensors);
    for (Tensor* tensor : tensors) {
        const auto freshFor = [&](const Operand& own) { return fresh.of(*tensor, own, tensor->shape); };
        std::optional<Moments> adam = adamMomentsOf(tensor);
        for (const Content& content : std::vector(tensor->contents))
            if (const Operand own(*tensor, content);
                role::isMoment(content.role) &&
                !(adam && (content.role == role::expAvg || content.role == role::expAvgSq)))
                editor.replace(*tensor, content.role, firstFinite({own, freshFor(own)}));
        if (!adam)
            continue;
        const py::Value settings =
            tensor->group ? editor.layout.state.groups[*tensor->group].hyperparameters : py::Value();
        const UpdateBound bound{edit.limit.value_or(HUGE_VAL), py::scalarOf(settings["eps"]).value_or(1e-8)};
        const Tensor* theirs = input ? input->find(tensor->name) : nullptr;
        if (const std::optional<Moments> earlier = adamMomentsOf(theirs); earlier && theirs->shape == tensor->shape)
            adam = withSoundMoments(*adam, *earlier, bound);
        adam = withSoundMoments(*adam, {freshFor(adam->momentum), freshFor(adam->variance)}, bound);
        editor.replace(*tensor, role::expAvg, adam->momentum);
        editor.replace(*tensor, role::expAvgSq, adam->variance);
    }
    editor.tell(fmt::format("{} the broken elements in the moments of {}{}", input ? "replace" : "reset",
                            counted(std::ssize(tensors), "tensor"), input ? " from " + input->name : ""),
                tensors);
}

void roundMasters(Editor& editor, const Edit& edit) {
    const std::vector<Tensor*> tensors = selectThose(editor, edit, "both masters and weights", [](const Tensor& t) {
        return t.find(role::master) && t.find(role::weight);
    });
    for (Tensor* tensor : tensors) {
        editor.roundMaster(*tensor);
        editor.pending().reconciled.insert(tensor->name);
    }
    editor.tell(fmt::format("round the weights of {} from their masters", counted(std::ssize(tensors), "tensor")),
                tensors);
}

void joinReplicas(Editor& editor, const Edit& edit) {
    const std::vector<Tensor*> tensors = selectThose(editor, edit, "copies on several ranks", [](const Tensor& t) {
        return std::ranges::any_of(t.contents, canDiffer);
    });
    for (Tensor* tensor : tensors) {
        for (const Content& content : std::vector(tensor->contents))
            if (canDiffer(content))
                editor.replace(*tensor, content.role, medianOfReplicas({*tensor, content}));
        editor.roundMaster(*tensor);
        editor.pending().reconciled.insert(tensor->name);
    }
    editor.tell(fmt::format("give all copies of {} their median", counted(std::ssize(tensors), "tensor")), tensors);
}

} // namespace shardscope::editing
