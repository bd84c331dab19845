#include "engine/edits/dequantize.h"

#include "engine/edits/operand.h"

#include <array>

namespace shardscope {
namespace {

/// This many codes are read at once.
constexpr Index batchElements = 128 << 10;
/// A strip of this many values is rounded while it is still in the cache.
constexpr Index stripElements = 2048;

/// Holds the codes and the scales of one range of the flattened tensor.
class Batch {
public:
    Batch(const Quantization& quantization, TensorReader& reader, Range range)
        : m_quantization(quantization), m_codesPerByte(quantization.levels.size() == 16 ? 2 : 1) {
        const Content& codes = quantization.codes.contents.front();
        const Index width = bytesOf(codes.dtype, 1);
        const Range stored{range.begin / m_codesPerByte / width, ceilDiv(ceilDiv(range.end, m_codesPerByte), width)};
        m_firstByte = stored.begin * width;
        m_codes = std::make_unique_for_overwrite<std::uint8_t[]>(stored.size() * width);
        reader.read({quantization.codes, codes}, stored, codes.dtype, reinterpret_cast<std::byte*>(m_codes.get()));

        // A range of several rows passes through every column of their blocks.
        const Index columns = quantization.matrix.columns;
        if (range.begin / columns != (range.end - 1) / columns)
            range = {range.begin / columns * columns, ceilDiv(range.end, columns) * columns};
        m_firstScale = scaleOf(range.begin);
        m_scales.resize(scaleOf(range.end - 1) + 1 - m_firstScale);
        reader.read({quantization.scales, quantization.scales.contents.front()},
                    Range{m_firstScale, m_firstScale + std::ssize(m_scales)}, m_scales.data());
    }

    void decode(Range range, float* out) const {
        const Index columns = m_quantization.matrix.columns;
        const Index width = m_quantization.block.columns;
        for (Index at = range.begin; at < range.end;) {
            const Index column = at % columns;
            const Index rowEnd = at + std::min(columns - column, range.end - at);
            const float* scale = &m_scales[scaleOf(at) - m_firstScale];
            for (Index length = width - column % width; at < rowEnd; length = width) {
                const Range run{at, at + std::min(length, rowEnd - at)};
                m_codesPerByte == 2 ? decodeHalves(run, *scale++, out + (at - range.begin))
                                    : decodeBytes(run, *scale++, out + (at - range.begin));
                at = run.end;
            }
        }
        if (const float factor = m_quantization.factor; factor != 1)
            std::for_each_n(out, range.size(), [=](float& value) { value *= factor; });
        if (const float offset = m_quantization.offset; offset != 0)
            std::for_each_n(out, range.size(), [=](float& value) { value += offset; });
    }

private:
    Index scaleOf(Index element) const {
        const Quantization::Size matrix = m_quantization.matrix;
        const Quantization::Size block = m_quantization.block;
        const Index row = element / matrix.columns;
        const Index blockRow = row / matrix.rows * ceilDiv(matrix.rows, block.rows) + row % matrix.rows / block.rows;
        return blockRow * ceilDiv(matrix.columns, block.columns) + element % matrix.columns / block.columns;
    }

    void decodeBytes(Range run, float scale, float* __restrict out) const {
        const std::uint8_t* codes = &m_codes[run.begin - m_firstByte];
        const float* levels = m_quantization.levels.data();
        // Groups of a fixed size let the compiler multiply and store vectors.
        constexpr Index group = 8;
        Index i = 0;
        for (; i + group <= run.size(); i += group)
            for (Index lane = 0; lane < group; ++lane)
                out[i + lane] = levels[codes[i + lane]] * scale;
        for (; i < run.size(); ++i)
            out[i] = levels[codes[i]] * scale;
    }

    void decodeHalves(Range run, float scale, float* __restrict out) const {
        const std::uint8_t* codes = &m_codes[run.begin / 2 - m_firstByte];
        std::array<float, 16> values;
        for (std::size_t code = 0; code < values.size(); ++code)
            values[code] = m_quantization.levels[code] * scale;
        const float* const end = out + run.size();
        if (run.begin % 2 != 0)
            *out++ = values[*codes++ & 15];
        for (; end - out >= 2; out += 2, ++codes) {
            out[0] = values[*codes >> 4];
            out[1] = values[*codes & 15];
        }
        if (out != end)
            *out = values[*codes >> 4];
    }

    const Quantization& m_quantization;
    Index m_codesPerByte;
    Index m_firstByte = 0;
    Index m_firstScale = 0;
    std::unique_ptr<std::uint8_t[]> m_codes;
    std::vector<float> m_scales;
};

class Dequantize : public FlatOperation {
public:
    explicit Dequantize(Quantization given)
        : FlatOperation(std::vector<Operand>{{given.codes, given.codes.contents.front()},
                                             {given.scales, given.scales.contents.front()}}),
          quantization(std::move(given)) {}

    const Quantization quantization;

private:
    void evaluateFlat(const Values& values, TensorReader& reader, Range range, DType as,
                      std::byte* out) const override {
        const DType dtype = values.content.dtype;
        std::array<float, stripElements> exact;
        std::array<std::uint16_t, stripElements> rounded;
        for (Index begin = range.begin; begin < range.end; begin += batchElements) {
            const Range part = intersect(range, {begin, begin + batchElements});
            const Batch batch(quantization, reader, part);
            for (Index at = part.begin; at < part.end; at += stripElements) {
                const Range strip = intersect(part, {at, at + stripElements});
                batch.decode(strip, exact.data());
                auto* from = reinterpret_cast<std::byte*>(exact.data());
                // A read in yet another type must still see the rounding.
                const bool roundsTwice = dtype != DType::F32 && dtype != as;
                if (roundsTwice) {
                    convertElements(DType::F32, from, dtype, reinterpret_cast<std::byte*>(rounded.data()),
                                    strip.size());
                    from = reinterpret_cast<std::byte*>(rounded.data());
                }
                convertElements(roundsTwice ? dtype : DType::F32, from, as, out + bytesOf(as, at - range.begin),
                                strip.size());
            }
        }
    }
};

} // namespace

Content dequantize(Quantization quantization, DType dtype) {
    return {.role = std::string(role::weight),
            .dtype = dtype,
            .combine = Combine::Computed,
            .expression = std::make_shared<const Dequantize>(std::move(quantization))};
}

const Quantization* quantizationOf(const Content& content) {
    const auto* expression = dynamic_cast<const Dequantize*>(content.expression.get());
    return expression ? &expression->quantization : nullptr;
}

} // namespace shardscope
