// Zero moments suit only Adam's first step. Later, bias correction no longer makes up for them, and the next update
// would be about three times the learning rate.

#include "engine/conversion/edits/editor.h"
#include "engine/edits/arithmetic.h"
#include "engine/support/text.h"

namespace shardscope::editing {
namespace {

/// PyTorch keeps a step as a tensor, and DeepSpeed as a number.
py::Value withStep(const py::Value& dict, Index step) {
    const py::Value& saved = dict["step"];
    if (!saved.isTensor())
        return saved.isNone() ? dict : dict.with("step", step);
    const py::TensorView& view = saved.tensor();
    const DType dtype = isFloating(view.dtype) ? view.dtype : DType::I64;
    std::string bytes(reinterpret_cast<const char*>(&step), sizeof step);
    if (alignas(double) std::array<std::byte, sizeof(double)> real{}; isFloating(dtype)) {
        convertElements(DType::I64, reinterpret_cast<const std::byte*>(&step), dtype, real.data(), 1);
        bytes.assign(reinterpret_cast<const char*>(real.data()), bytesOf(dtype, 1));
    }
    return dict.with("step", py::makeLiteralTensor(dtype, view.shape, std::move(bytes)));
}

} // namespace

void setOptimizerStep(Tensor& tensor, Index step) {
    tensor.scalars = withStep(tensor.scalars, step);
}

void setOptimizerStep(Layout& layout, Index step) {
    for (Tensor& tensor : layout.tensors)
        setOptimizerStep(tensor, step);
    for (ParameterGroup& group : layout.state.groups) {
        group.step = step;
        group.hyperparameters = withStep(group.hyperparameters, step);
    }
}

void resetMoments(Editor& editor, const std::vector<Tensor*>& tensors) {
    // Only with the groups does an output keep the optimizer's step apart from the run's.
    const bool isAll = !editor.layout.state.groups.empty() &&
                       std::ranges::count_if(editor.layout.tensors, hasMoments) == std::ssize(tensors);
    const auto scale = editor.varianceScaleWithout(tensors);
    for (Tensor* tensor : tensors) {
        const bool restarts = isAll || (editor.hasOwnSteps && tensor->scalars.find("step"));
        for (const Content& content : std::vector(tensor->contents)) {
            if (!role::isMoment(content.role))
                continue;
            const Operand own(*tensor, content);
            const Operand fresh = editor.freshMoment(own, scale, tensor->shape);
            editor.replace(*tensor, content.role, restarts ? zerosLike(own, tensor->shape) : fresh);
        }
        if (restarts)
            setOptimizerStep(*tensor, 0);
    }
    if (isAll)
        setOptimizerStep(editor.layout, 0);
}

void resetOptimizer(Editor& editor, const Edit& edit) {
    std::vector<Tensor*> tensors = editor.select(edit.tensors);
    std::erase_if(tensors, [](const Tensor* tensor) { return !hasMoments(*tensor); });
    if (tensors.empty())
        refuse("no tensor that matches {} has moments{}", joinFirst(edit.tensors, 3),
               std::ranges::count(editor.layout.tensors, TensorKind::Nameless, &Tensor::kind) > 0
                   ? ". The optimizer saved them by position, and --model or --names gives them their names"
                   : "");
    resetMoments(editor, tensors);
    editor.tell(fmt::format("reset the moments of {}", counted(std::ssize(tensors), "tensor")), tensors);
}

} // namespace shardscope::editing
