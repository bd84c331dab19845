#include "engine/conversion/edits/moments.h"

#include "engine/edits/arithmetic.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/support/text.h"

#include <unordered_set>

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

FreshMoments::FreshMoments(const Editor& editor, const std::vector<Tensor*>& suspects) : m_editor(editor) {
    constexpr std::size_t mostSampled = 512;
    const std::vector<Tensor>& tensors = editor.layout.tensors;
    const std::unordered_set<const Tensor*> excluded(suspects.begin(), suspects.end());
    std::vector<Operand> others;
    for (std::size_t at = 0; at < tensors.size(); at += tensors.size() / mostSampled + 1)
        if (!excluded.contains(&tensors[at]) && tensors[at].find(role::expAvgSq))
            others.push_back(operandOf(tensors[at], role::expAvgSq));
    m_scale = varianceScaleOf(std::move(others));
    for (const ParameterGroup& group : editor.layout.state.groups)
        m_step = std::max(m_step, group.step);
    for (const Edit& edit : editor.checkpoint.edits)
        if (const Setting setting = edit.edit == EditKind::Set ? parseSetting(edit.setting) : Setting();
            setting.key == "step")
            m_step = std::max(m_step, {setting.value.integer()});
}

Operand FreshMoments::of(const Tensor& tensor, const Operand& own, Shape shape) const {
    const std::string& moment = own.content().role;
    const bool isVariance = moment == role::expAvgSq || moment == "max_exp_avg_sq" || moment == "square_avg";
    if (!isVariance && moment != role::expAvg && moment != "momentum_buffer")
        refuse("no safe start is known for the optimizer's {} of {}", moment, own.name());
    return isVariance && m_step != 0 ? safeVariance(own, m_scale, marginFor(tensor), std::move(shape))
                                     : zerosLike(own, std::move(shape));
}

/// From zero momentum and the variance v, a gradient g gives an update of at most the learning rate if
/// beta2 v >= g^2 ((1 - beta1)^2 c2 / c1^2 - (1 - beta2)), where c1 and c2 are the bias corrections of that step. The
/// margin makes that hold for gradients of 20 times the tensor's largest running one.
double FreshMoments::marginFor(const Tensor& tensor) const {
    constexpr double reach = 20;
    constexpr double least = 0.25;
    const py::Value settings = tensor.group ? m_editor.layout.state.groups[*tensor.group].hyperparameters : py::Value();
    const py::List betas = settings["betas"].isSequence() ? settings["betas"].elements() : py::List();
    const double first = betas.size() == 2 ? py::scalarOf(betas[0]).value_or(0.9) : 0.9;
    const double second = betas.size() == 2 ? py::scalarOf(betas[1]).value_or(0.999) : 0.999;
    const auto correction = [](double beta, std::optional<Index> step) {
        return step > 0 ? 1 - std::pow(beta, *step) : 1;
    };
    const bool corrects = m_step && (!settings.find("bias_correction") || settings["bias_correction"].truth());
    const std::optional<Index> next = corrects ? std::optional(*m_step + 1) : std::nullopt;
    const double excess = std::pow((1 - first) / correction(first, next), 2) * correction(second, next) - (1 - second);
    const double margin = reach * reach * excess / second / correction(second, m_editor.storedStep);
    return std::isfinite(margin) ? std::max(margin, least) : least;
}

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
    const FreshMoments moments(editor, tensors);
    for (Tensor* tensor : tensors) {
        const bool restarts = isAll || (editor.hasOwnSteps && tensor->scalars.find("step"));
        for (const Content& content : std::vector(tensor->contents)) {
            if (!role::isMoment(content.role))
                continue;
            const Operand own(*tensor, content);
            const Operand fresh = moments.of(*tensor, own, tensor->shape);
            editor.replace(*tensor, content.role, restarts ? zerosLike(own, tensor->shape) : fresh);
        }
        if (restarts || tensor->group)
            setOptimizerStep(*tensor, restarts ? 0 : editor.layout.state.groups[*tensor->group].step.value_or(0));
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
