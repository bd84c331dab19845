#include "engine/analysis/values/histogram.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace shardscope {
namespace {

constexpr int stepsPerOctave = 16;
constexpr int mantissaBits = 23;
/// A magnitude's step within its octave is looked up by this many leading bits of its mantissa.
constexpr int tableBits = 10;
constexpr int finestLevel = -149;

/// Returns the leading mantissa bits at which a step starts.
int startOfStep(Index step) {
    return static_cast<int>(
        std::lround((std::exp2(static_cast<double>(step) / stepsPerOctave) - 1) * (1 << tableBits)));
}

const std::array<std::uint8_t, 1 << tableBits>& stepTable() {
    static const auto table = [] {
        std::array<std::uint8_t, 1 << tableBits> steps{};
        for (std::uint8_t step = 0; step < stepsPerOctave; ++step)
            std::fill(steps.begin() + startOfStep(step), steps.end(), step);
        return steps;
    }();
    return table;
}

double magnitudeAt(Index key) {
    const double fraction = std::ldexp(startOfStep(key % stepsPerOctave), -tableBits);
    const int exponent = static_cast<int>(key / stepsPerOctave);
    if (exponent == 0)
        return std::max(std::ldexp(fraction, -126), std::ldexp(1.0, finestLevel));
    return std::ldexp(1 + fraction, exponent - 127);
}

Index coarsened(Index bin, int levels) {
    return bin >> std::min(levels, 63);
}

Index floorOf(double value) {
    const auto integer = static_cast<Index>(value);
    return integer - (static_cast<double>(integer) > value ? 1 : 0);
}

} // namespace

GrowingHistogram::GrowingHistogram(Scale scale, int mostBins, std::span<const float> values,
                                   const kernels::Tally& tally)
    : GrowingHistogram(scale, mostBins) {
    if (scale == Scale::Linear && tally.finite() > 0)
        countLinear(values, tally);
    else if (scale == Scale::Logarithmic && tally.finite() > tally.zeros)
        countLogarithmic(values);
}

void GrowingHistogram::countLinear(std::span<const float> values, const kernels::Tally& tally) {
    const float largest = std::max(-tally.min, tally.max);
    m_level = largest > 0 ? std::max(finestLevel, std::ilogb(largest) - mantissaBits) : finestLevel;
    cover(m_level, floorOf(std::ldexp(double{tally.min}, -m_level)), floorOf(std::ldexp(double{tally.max}, -m_level)));
    const double scale = std::ldexp(1.0, -m_level);
    const Index first = m_first;
    for (const float value : values)
        if (std::isfinite(value))
            ++m_counts[floorOf(value * scale) - first];
}

void GrowingHistogram::countLogarithmic(std::span<const float> values) {
    constexpr std::uint32_t infinityBits = 0x7F800000;
    const auto& steps = stepTable();
    std::vector<Index> fine(std::size_t{255} * stepsPerOctave);
    for (const float value : values) {
        const std::uint32_t bits = std::bit_cast<std::uint32_t>(std::abs(value));
        if (bits != 0 && bits < infinityBits)
            ++fine[(bits >> mantissaBits) * stepsPerOctave +
                   steps[(bits >> (mantissaBits - tableBits)) % steps.size()]];
    }
    while (fine.back() == 0)
        fine.pop_back();
    m_first = std::ranges::find_if(fine, [](Index count) { return count > 0; }) - fine.begin();
    m_counts.assign(fine.begin() + m_first, fine.end());
    cover(0, m_first, m_first);
}

void GrowingHistogram::cover(int level, Index first, Index last) {
    if (level < m_level) {
        first = coarsened(first, m_level - level);
        last = coarsened(last, m_level - level);
        level = m_level;
    }
    if (!m_counts.empty()) {
        first = std::min(first, coarsened(m_first, level - m_level));
        last = std::max(last, coarsened(m_first + std::ssize(m_counts) - 1, level - m_level));
    }
    for (; last - first >= m_mostBins; ++level) {
        first >>= 1;
        last >>= 1;
    }
    std::vector<Index> counts(last - first + 1);
    for (Index i = 0; i < std::ssize(m_counts); ++i)
        counts[coarsened(m_first + i, level - m_level) - first] += m_counts[i];
    m_level = level;
    m_first = first;
    m_counts = std::move(counts);
}

void GrowingHistogram::merge(const GrowingHistogram& other) {
    if (m_counts.empty()) {
        *this = other;
    } else if (!other.m_counts.empty()) {
        cover(other.m_level, other.m_first, other.m_first + std::ssize(other.m_counts) - 1);
        for (Index i = 0; i < std::ssize(other.m_counts); ++i)
            m_counts[coarsened(other.m_first + i, m_level - other.m_level) - m_first] += other.m_counts[i];
    }
}

Histogram GrowingHistogram::result() const {
    Histogram histogram{.counts = m_counts};
    for (Index bin = m_first; !m_counts.empty() && bin <= m_first + std::ssize(m_counts); ++bin)
        histogram.edges.push_back(m_scale == Scale::Linear ? std::ldexp(static_cast<double>(bin), m_level)
                                                           : magnitudeAt(bin << m_level));
    return histogram;
}

} // namespace shardscope
