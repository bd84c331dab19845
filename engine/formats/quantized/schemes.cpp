#include "engine/formats/quantized/schemes.h"

#include <array>

namespace shardscope::quantized {

std::vector<float> levelsOf(DType dtype) {
    std::array<std::byte, 256> codes{};
    for (std::size_t code = 0; code < codes.size(); ++code)
        codes[code] = static_cast<std::byte>(code);
    std::vector<float> levels(codes.size());
    convertElements(dtype, codes.data(), DType::F32, reinterpret_cast<std::byte*>(levels.data()), std::ssize(codes));
    return levels;
}

Tensor weightOf(const Tensor& tensor) {
    const Content* weight = tensor.find(role::weight);
    if (!weight || !canConvert(weight->dtype, DType::F32))
        fail("{} holds no real numbers", tensor.name);
    return {.name = tensor.name, .shape = tensor.shape, .contents = {*weight}};
}

} // namespace shardscope::quantized
