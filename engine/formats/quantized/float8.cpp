// An FP8 weight is multiplied by a scale for the entire tensor, for each row or for each block. The scale's name ends
// in `_scale_inv` if it is the inverse of the one that quantized the weight, so both names are factors.

#include "engine/formats/quantized/schemes.h"

namespace shardscope::quantized {
namespace {

using Size = Quantization::Size;

std::optional<Size> sizeIn(const Json& pair) {
    const auto isSize = [](const Json& size) { return size.isInteger() && size.integer() > 0; };
    if (!pair.isArray() || pair.array().size() != 2 || !std::ranges::all_of(pair.array(), isSize))
        return std::nullopt;
    return Size{pair.array()[0].integer(), pair.array()[1].integer()};
}

std::vector<Size> blockSizesIn(const Json& config) {
    std::vector<Json> pairs{config["weight_block_size"]};
    if (config["quant_method"] == Json("fp8") && !config.find("weight_block_size"))
        pairs.emplace_back(Json::Array{128, 128}); // This is the default of transformers.
    // compressed-tensors has a size for each group of layers.
    if (const Json& groups = config["config_groups"]; groups.isObject())
        for (const auto& [name, group] : groups.object())
            pairs.insert(pairs.end(),
                         {group["weights"]["block_structure"], Json::Array{1, group["weights"]["group_size"]}});
    std::vector<Size> sizes;
    for (const Json& pair : pairs)
        if (const std::optional<Size> size = sizeIn(pair); size && std::ranges::count(sizes, *size) == 0)
            sizes.push_back(*size);
    return sizes;
}

/// Returns how many scales each matrix has along its two axes.
Size gridOf(const Tensor& codes, const Tensor& scales) {
    const auto leading = std::ssize(codes.shape) - 2;
    const auto axes = std::ssize(scales.shape) - leading;
    if (axes < 0 || axes > 2 || !std::equal(codes.shape.begin(), codes.shape.end() - 2, scales.shape.begin()) ||
        (axes == 1 && scales.shape.back() != 1 && scales.shape.back() != codes.shape[leading]))
        refuse("nothing says how scales of the shape {} apply to {} of the shape {}", formatShape(scales.shape),
               codes.name, formatShape(codes.shape));
    return {axes > 0 ? scales.shape[leading] : 1, axes > 1 ? scales.shape.back() : 1};
}

Size blockOf(const Json& config, const Tensor& codes, const Tensor& scales, Size matrix) {
    const Size grid = gridOf(codes, scales);
    // One scale along an axis, or one for each element, can mean only one thing. Two for 256 rows could be of any size
    // from 128 to 255.
    if ((grid.rows == 1 || grid.rows == matrix.rows) && (grid.columns == 1 || grid.columns == matrix.columns))
        return {matrix.rows / grid.rows, matrix.columns / grid.columns};
    const std::vector<Size> given = blockSizesIn(config);
    std::vector<Size> fitting = given;
    std::erase_if(fitting, [&](Size block) {
        return Size{ceilDiv(matrix.rows, block.rows), ceilDiv(matrix.columns, block.columns)} != grid;
    });
    if (given.empty() || fitting.size() > 1)
        refuse("{} has FP8 scales for blocks, and no config gives their one size; --model takes the config.json with "
               "its weight_block_size",
               codes.name);
    // Each expert's gate and up matrices may have been quantized apart, and then a block ends where they meet.
    const Size block = fitting.empty() ? given.front() : fitting.front();
    const Index half = matrix.rows / 2;
    if (codes.name.find("gate_up_proj") != std::string::npos && half % block.rows != 0 &&
        grid.rows == 2 * ceilDiv(half, block.rows))
        refuse("{} joins two matrices of {} rows, and nothing says whether a block of {} rows starts at the second",
               codes.name, half, block.rows);
    if (fitting.empty())
        fail("{} has the shape {}, which does not fit {} of the shape {} in the config's blocks of {} x {}",
             scales.name, formatShape(scales.shape), codes.name, formatShape(codes.shape), block.rows, block.columns);
    return block;
}

/// These change what the codes stand for: zero points, second scales, smoothing, reordered columns and sparsity.
void refuseFurtherTerms(const Source& source, const Tensor& codes) {
    const std::string module = codes.name.substr(0, codes.name.rfind('.') + 1);
    for (const std::string& name :
         {codes.name + "_zero_point", codes.name + "_scale_2", codes.name + "_global_scale", codes.name + "_g_idx",
          codes.name + "_offset", module + "pre_quant_scale", module + "input_quantizer._pre_quant_scale"})
        if (source.tensors.find(name))
            refuse("{} is quantized with {}, which Shardscope does not apply", codes.name, name);
}

} // namespace

std::optional<Weight> asFloat8(const Source& source, const Tensor& codes) {
    const DType dtype = codes.contents.front().dtype;
    if (!isFloating(dtype) || bitsOf(dtype) != 8 || codes.shape.size() < 2 || elementsOf(codes.shape) == 0)
        return std::nullopt;
    const Tensor* inverse = source.tensors.find(codes.name + "_scale_inv");
    const Tensor* plain = source.tensors.find(codes.name + "_scale");
    const Tensor* scales = inverse ? inverse : plain;
    if (!scales)
        return std::nullopt;
    if (inverse && plain)
        refuse("{} has two scales, {} and {}", codes.name, inverse->name, plain->name);
    refuseFurtherTerms(source, codes);
    Weight weight{.quantization = {std::string(nameOf(dtype)), weightOf(codes), levelsOf(dtype), weightOf(*scales)},
                  .shape = codes.shape,
                  .scales = {scales}};
    Quantization& quantization = weight.quantization;
    DType& scaleType = quantization.scales.contents.front().dtype;
    // MXFP8 stores its powers of two as plain bytes.
    scaleType = scaleType == DType::U8 ? DType::F8E8M0 : scaleType;
    if (!isFloating(scaleType))
        refuse("the scales of {} are {}, and not floating-point numbers", codes.name, nameOf(scaleType));
    if (elementsOf(scales->shape) == 1) {
        quantization.block = quantization.matrix = {1, elementsOf(codes.shape)};
    } else {
        quantization.matrix = {codes.shape[codes.shape.size() - 2], codes.shape.back()};
        quantization.block = blockOf(source.config, codes, *scales, quantization.matrix);
    }
    const std::optional<Size> given = sizeIn(source.config["weight_block_size"]);
    weight.description = given ? fmt::format("FP8 in blocks of {} x {}", given->rows, given->columns) : "scaled FP8";
    return weight;
}

} // namespace shardscope::quantized
