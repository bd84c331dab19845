#include "engine/formats/common/quantization.h"

#include "engine/layout/layout_index.h"
#include "engine/models/model.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

bool isScale(const Tensor& tensor) {
    return tensor.name.find("scale") != std::string::npos || tensor.name.ends_with(".SCB");
}

/// bitsandbytes can store its packed codes in a floating type, so only these entries give it away.
bool isOfBitsAndBytes(const Tensor& tensor) {
    return tensor.name.ends_with(".absmax") || tensor.name.find(".quant_state.") != std::string::npos;
}

bool isPartOfQuantized(const Layout& layout, const Tensor& tensor) {
    return holdsCodes(layout, tensor) || isOfBitsAndBytes(tensor);
}

/// Transformer Engine keeps its scales in `_extra_state`. FP8 values without any scale are plain numbers.
bool hasScales(const Layout& layout) {
    return std::ranges::any_of(layout.tensors, isScale) || std::ranges::any_of(layout.tensors, isOfBitsAndBytes) ||
           !layout.state.moduleExtras.empty() || quantizationConfigOf(layout).isObject();
}

} // namespace

const Json& quantizationConfigOf(const Layout& layout) {
    static const Json none;
    const Json& config = layout.model ? layout.model->config : none;
    const Json& own = config["quantization_config"];
    return own.isNull() ? config["text_config"]["quantization_config"] : own;
}

bool holdsCodes(const Layout& layout, const Tensor& tensor) {
    const Content* weights = tensor.bestWeights();
    if (!weights || weights->dtype == DType::Bool)
        return false;
    if (isFloating(weights->dtype))
        return bitsOf(weights->dtype) < 16;
    // Methods have all sorts of names for their codes. Matrices of positions or indices have 64 bits.
    if (tensor.shape.size() > 1 && bitsOf(weights->dtype) < 64 && quantizationConfigOf(layout).isObject())
        return true;
    // These are the names of bitsandbytes, GPTQ, AWQ, compressed-tensors, MXFP4, HQQ, Quanto and torchao.
    return std::ranges::any_of(std::array{"weight", "weight_packed", "_blocks", "W_q", "._data", "qdata"},
                               [&](const char* ending) { return tensor.name.ends_with(ending); });
}

bool isQuantized(const Layout& layout) {
    const auto isPart = [&](const Tensor& tensor) { return isPartOfQuantized(layout, tensor); };
    return std::ranges::any_of(layout.tensors, isPart) && hasScales(layout);
}

std::string codesDescribedBy(const std::string& name) {
    static const RE2 part(
        R"((.*)\.(?:SCB|weight_format|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)))");
    std::string module;
    return RE2::FullMatch(name, part, &module) ? module + ".weight" : "";
}

const Tensor* findQuantized(const Layout& layout, const std::vector<const Tensor*>& tensors) {
    const auto found = std::ranges::find_if(tensors, [&](const Tensor* t) { return isPartOfQuantized(layout, *t); });
    return found != tensors.end() && hasScales(layout) ? *found : nullptr;
}

void requireQuantizedTypesKept(const Layout& source, const Layout& target) {
    if (!isQuantized(source))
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
        const bool isTrained = tensor.kind == TensorKind::Trainable && !holdsCodes(source, tensor);
        if (before && after && before->dtype != after->dtype && !isTrained)
            refuse("the model is quantized, and this format would store {} as {} instead of {}, without applying its "
                   "scales. --format dcp and `merge` keep the types, and `merge --dtype` dequantizes",
                   tensor.name, nameOf(after->dtype), nameOf(before->dtype));
    }
}

} // namespace shardscope
