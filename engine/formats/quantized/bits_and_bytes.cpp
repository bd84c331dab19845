// bitsandbytes packs a flattened weight into 4 bits, or stores 8 bits with a scale for each row.

#include "engine/formats/quantized/schemes.h"

#include <cmath>

namespace shardscope::quantized {
namespace {

/// bitsandbytes saves these as `quant_map` too, but its kernels never read that.
std::vector<float> levelsOfFourBits(std::string_view kind) {
    if (kind == "nf4")
        return {-1.0F,
                -0.6961928009986877F,
                -0.5250730514526367F,
                -0.39491748809814453F,
                -0.28444138169288635F,
                -0.18477343022823334F,
                -0.09105003625154495F,
                0.0F,
                0.07958029955625534F,
                0.16093020141124725F,
                0.24611230194568634F,
                0.33791524171829224F,
                0.44070982933044434F,
                0.5626170039176941F,
                0.7229568362236023F,
                1.0F};
    std::vector<float> levels{0, 0.0625F, 8, 12, 4, 6, 2, 3, -0.0F, -0.0625F, -8, -12, -4, -6, -2, -3};
    for (float& level : levels)
        level /= 12;
    return levels;
}

/// The settings are JSON, stored as a tensor of bytes.
Json settingsIn(TensorReader& reader, const Tensor& state) {
    constexpr Index mostBytes = 4096;
    const Content* bytes = state.find(role::weight);
    if (!bytes || bytes->dtype != DType::U8 || elementsOf(state.shape) > mostBytes)
        fail("{} is not a short text of the type uint8", state.name);
    std::string text(elementsOf(state.shape), '\0');
    reader.read({state, *bytes}, Range{0, std::ssize(text)}, DType::U8, reinterpret_cast<std::byte*>(text.data()));
    return parseJson(text, state.name);
}

class FourBitWeight {
public:
    FourBitWeight(const Source& source, const Tensor& codes) : m_source(source), m_codes(codes) {}

    Weight read(const std::string& kind, const Tensor& state) {
        m_weight.scales = {&state};
        if (const Tensor* map = m_source.tensors.find(m_codes.name + ".quant_map"))
            m_weight.scales.push_back(map);
        const Json settings = readSettings(state);
        const Index count = elementsOf(m_weight.shape);
        const Index block = blockSize(settings["blocksize"]);
        const Tensor codes = weightOf(m_codes);
        const DType storage = codes.contents.front().dtype;
        if (elementsOf(codes.shape) != ceilDiv(ceilDiv(count, 2), bytesOf(storage, 1)))
            fail("{} holds {} bytes, which are not the 4-bit codes of a tensor of the shape {}", codes.name,
                 bytesOf(storage, elementsOf(codes.shape)), formatShape(m_weight.shape));
        const bool isNested = settings.find("nested_blocksize") != nullptr;
        Tensor scales = part("absmax", ceilDiv(count, block), isNested);
        if (isNested)
            scales.contents = {dequantize(nestedIn(scales, settings), DType::F32)};
        m_weight.quantization = {kind, codes, levelsOfFourBits(kind), std::move(scales), {1, count}, {1, block}};
        m_weight.description = fmt::format("{} in blocks of {}{}", kind, block, isNested ? " with 8-bit scales" : "");
        return std::move(m_weight);
    }

private:
    Json readSettings(const Tensor& state) try {
        Json settings = settingsIn(m_source.reader, state);
        for (const Json& size : settings["shape"].array())
            m_weight.shape.push_back(size.integer());
        const std::optional<DType> dtype = dtypeNamed(settings["dtype"].string());
        if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16)
            fail("it names the type {}", settings["dtype"].string());
        m_weight.dtype = *dtype;
        return settings;
    } catch (const Error& error) {
        fail("the quant_state of {} is unreadable: {}", m_codes.name, error.what());
    }

    Index blockSize(const Json& size) const {
        if (!size.isInteger() || size.integer() < 1)
            fail("the quant_state of {} gives the block size {}", m_codes.name, toText(size));
        return size.integer();
    }

    Tensor part(std::string_view key, Index count, bool holdsCodes = false) {
        const Tensor* tensor = m_source.tensors.find(fmt::format("{}.{}", m_codes.name, key));
        if (!tensor)
            fail("{} is quantized to 4 bits, and its {} is missing", m_codes.name, key);
        Tensor weight = weightOf(*tensor);
        const DType dtype = weight.contents.front().dtype;
        if (elementsOf(weight.shape) != count || (holdsCodes ? dtype != DType::U8 : !isFloating(dtype)))
            fail("{} holds {} values of the type {}, and its weight needs {} of the type {}", weight.name,
                 elementsOf(weight.shape), nameOf(dtype), count, holdsCodes ? "uint8" : "float32");
        m_weight.scales.push_back(tensor);
        return weight;
    }

    /// Double quantization subtracts the mean of the scales, and quantizes the rest to 8 bits.
    Quantization nestedIn(const Tensor& scales, const Json& settings) {
        const Index count = elementsOf(scales.shape);
        const Index block = blockSize(settings["nested_blocksize"]);
        if (!settings["nested_offset"].isNumber())
            fail("the quant_state of {} has no nested_offset", m_codes.name);
        if (settings["nested_dtype"] != Json("float32"))
            refuse("the scales of {} are computed in {}, and Shardscope does that only in float32", m_codes.name,
                   toText(settings["nested_dtype"]));
        std::vector<float> levels(256);
        const Tensor map = part("nested_quant_map", std::ssize(levels));
        m_source.reader.read({map, map.contents.front()}, Range{0, std::ssize(levels)}, levels.data());
        return {.codes = scales,
                .levels = std::move(levels),
                .scales = part("nested_absmax", ceilDiv(count, block)),
                .matrix = {1, count},
                .block = {1, block},
                .offset = static_cast<float>(settings["nested_offset"].number())};
    }

    const Source& m_source;
    const Tensor& m_codes;
    Weight m_weight;
};

} // namespace

std::optional<Weight> asBitsAndBytes4(const Source& source, const Tensor& codes) {
    for (const char* kind : {"nf4", "fp4"})
        if (const Tensor* state = source.tensors.find(fmt::format("{}.quant_state.bitsandbytes__{}", codes.name, kind)))
            return FourBitWeight(source, codes).read(kind, *state);
    if (source.tensors.find(codes.name + ".absmax"))
        fail("{} is quantized by bitsandbytes, and its quant_state is missing", codes.name);
    return std::nullopt;
}

std::optional<Weight> asBitsAndBytes8(const Source& source, const Tensor& codes) {
    const std::string module = codes.name.substr(0, codes.name.rfind('.') + 1);
    const bool isCandidate = codes.name == module + "weight" && codes.contents.front().dtype == DType::I8;
    const Tensor* scales = isCandidate ? source.tensors.find(module + "SCB") : nullptr;
    if (!scales)
        return std::nullopt;
    if (codes.shape.size() != 2 || elementsOf(scales->shape) != codes.shape[0])
        fail("{} has the shape {}, which is not one scale for each row of {} of the shape {}", scales->name,
             formatShape(scales->shape), codes.name, formatShape(codes.shape));
    Weight weight{.quantization = {.name = "int8",
                                   .codes = weightOf(codes),
                                   .levels = levelsOf(DType::I8),
                                   .scales = weightOf(*scales),
                                   .matrix = {codes.shape[0], codes.shape[1]},
                                   .block = {1, codes.shape[1]},
                                   .factor = static_cast<float>(1.0 / 127)},
                  .shape = codes.shape,
                  .description = "int8 with a scale for each row",
                  .scales = {scales}};
    if (const Tensor* stored = source.tensors.find(module + "weight_format")) {
        const Tensor format = weightOf(*stored);
        float number = NAN;
        if (elementsOf(format.shape) == 1)
            source.reader.read({format, format.contents.front()}, Range{0, 1}, &number);
        if (number != 0)
            refuse("{} is stored in the tiles of an old GPU kernel, and not row by row", codes.name);
        weight.scales.push_back(stored);
    }
    return weight;
}

} // namespace shardscope::quantized
