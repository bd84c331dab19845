#include "engine/formats/common/quantization.h"

#include "engine/layout/layout_index.h"

namespace shardscope {
namespace {

bool isScale(const Tensor& tensor) {
    return tensor.name.find("scale") != std::string::npos || tensor.name.ends_with(".SCB");
}

/// bitsandbytes can store its packed codes in a floating type, so only these entries give it away.
bool isOfBitsAndBytes(const Tensor& tensor) {
    return tensor.name.ends_with(".absmax") || tensor.name.find(".quant_state.") != std::string::npos;
}

/// Matches FP8 weights, and the integer ones of bitsandbytes, GPTQ, AWQ, compressed-tensors and MXFP4.
bool holdsCodes(const Tensor& tensor) {
    const Content* weights = tensor.bestWeights();
    if (!weights || weights->dtype == DType::Bool)
        return false;
    if (isFloating(weights->dtype))
        return bitsOf(weights->dtype) < 16;
    return std::ranges::any_of(std::array{"weight", "weight_packed", "_blocks", "W_q", "._data", "qdata"},
                               [&](const char* ending) { return tensor.name.ends_with(ending); });
}

bool isQuantized(const Tensor& tensor) {
    return holdsCodes(tensor) || isOfBitsAndBytes(tensor);
}

} // namespace

const Tensor* findQuantized(const Layout& layout, const std::vector<const Tensor*>& tensors) {
    const auto found = std::ranges::find_if(tensors, [](const Tensor* t) { return isQuantized(*t); });
    if (found == tensors.end())
        return nullptr;
    // Transformer Engine keeps its scales in `_extra_state`. FP8 values without any scale are plain numbers.
    const bool hasScales = std::ranges::any_of(layout.tensors, isScale) ||
                           std::ranges::any_of(layout.tensors, isOfBitsAndBytes) || !layout.state.moduleExtras.empty();
    return hasScales ? *found : nullptr;
}

void requireQuantizedTypesKept(const Layout& source, const Layout& target) {
    if (std::ranges::none_of(source.tensors, isQuantized))
        return;
    const TensorsByName saved(source);
    std::vector<const Tensor*> written;
    for (const Tensor& tensor : target.tensors)
        written.push_back(saved.find(tensor.name));
    if (!findQuantized(source, written))
        return;
    for (std::size_t index = 0; index < written.size(); ++index) {
        const Tensor& tensor = *written[index];
        const Content* before = tensor.bestWeights();
        const Content* after = target.tensors[index].bestWeights();
        const bool isTrained = tensor.kind == TensorKind::Trainable && !holdsCodes(tensor);
        if (before && after && before->dtype != after->dtype && !isTrained)
            refuse("the model is quantized, and this format would store {} as {} instead of {}, without applying its "
                   "scales. --format dcp and `merge` keep the types",
                   tensor.name, nameOf(after->dtype), nameOf(before->dtype));
    }
}

} // namespace shardscope
