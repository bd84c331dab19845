#pragma once

#include "engine/messages/analysis.h"
#include "kernels/statistics.h"

namespace shardscope {

/// An exact histogram in one pass, without knowing the range beforehand. Bins are aligned to a power of two, so when
/// the range grows, neighbours merge and no value is counted on the wrong side of an edge.
class GrowingHistogram {
public:
    enum class Scale : std::uint8_t { Linear, Logarithmic };

    /// `mostBins` is at least 2.
    GrowingHistogram(Scale scale, int mostBins) : m_scale(scale), m_mostBins(mostBins) {}
    /// `tally` must be the tally of `values`.
    GrowingHistogram(Scale scale, int mostBins, std::span<const float> values, const kernels::Tally& tally);

    void merge(const GrowingHistogram& other);
    Histogram result() const;

private:
    void countLinear(std::span<const float> values, const kernels::Tally& tally);
    void countLogarithmic(std::span<const float> values);
    /// Merges the counts into bins of `level` or coarser, with room for the bins `first` to `last` of that level.
    void cover(int level, Index first, Index last);

    Scale m_scale;
    int m_mostBins;
    /// Bin k spans k x 2^level to (k + 1) x 2^level: of the value, or of its logarithm in sixteenths of an octave.
    int m_level = 0;
    Index m_first = 0;
    std::vector<Index> m_counts;
};

} // namespace shardscope
