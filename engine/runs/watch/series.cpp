#include "engine/runs/watch/series.h"

#include "engine/support/text.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace shardscope {

void Series::Bucket::add(Index step, double value) {
    add(std::isfinite(value) ? Bucket{value, value, value, 1} : Bucket{.firstNonFinite = step});
}

void Series::Bucket::add(const Bucket& later) {
    low = std::min(low, later.low);
    high = std::max(high, later.high);
    sum += later.sum;
    finite += later.finite;
    if (!firstNonFinite)
        firstNonFinite = later.firstNonFinite;
}

void Series::append(Index step, double value) {
    if (!empty() && step <= m_steps.back())
        dropAfter(step - 1);
    m_steps.push_back(step);
    m_values.push_back(value);
    if (m_steps.size() % blockSize == 0)
        m_blocks.push_back(summaryOf(m_steps.size() - blockSize, m_steps.size()));
}

void Series::dropAfter(Index step) {
    const std::size_t size = positionOf(step + 1);
    m_steps.resize(size);
    m_values.resize(size);
    m_blocks.resize(size / blockSize);
}

std::size_t Series::positionOf(Index step) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(m_steps, step) - m_steps.begin());
}

Series::Bucket Series::summaryOf(std::size_t begin, std::size_t end) const {
    Bucket bucket;
    while (begin < end) {
        if (begin % blockSize == 0 && begin + blockSize <= end && begin / blockSize < m_blocks.size()) {
            bucket.add(m_blocks[begin / blockSize]);
            begin += blockSize;
        } else {
            bucket.add(m_steps[begin], m_values[begin]);
            ++begin;
        }
    }
    return bucket;
}

Curve Series::summarize(std::string name, const StepWindow& window) const {
    Curve curve{std::move(name)};
    if (empty())
        return curve;
    const Index first = std::clamp(window.first.value_or(0), m_steps.front(), m_steps.back() + 1);
    const Index last = std::clamp(window.last.value_or(m_steps.back()), first - 1, m_steps.back());
    // Buckets lie on a grid of a power of two, so that a growing or panned curve does not shimmer.
    const auto width =
        static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(ceilDiv(last - first + 1, window.buckets))));
    bool crowded = false;
    const auto addBucket = [&](std::size_t begin, std::size_t end) {
        const Bucket bucket = summaryOf(begin, end);
        if (bucket.firstNonFinite)
            curve.nonFinite.push_back(*bucket.firstNonFinite);
        if (bucket.finite == 0)
            return;
        crowded = crowded || bucket.finite > 1;
        curve.steps.push_back(static_cast<double>(m_steps[begin] + m_steps[end - 1]) / 2);
        curve.mean.push_back(bucket.sum / static_cast<double>(bucket.finite));
        curve.low.push_back(bucket.low);
        curve.high.push_back(bucket.high);
    };
    std::size_t begin = positionOf(first);
    const std::size_t stop = positionOf(last + 1);
    if (begin > 0)
        addBucket(begin - 1, begin);
    while (begin < stop) {
        const std::size_t end = std::min(stop, positionOf((m_steps[begin] / width + 1) * width));
        addBucket(std::exchange(begin, end), end);
    }
    if (stop < m_steps.size())
        addBucket(stop, stop + 1);
    if (!crowded)
        curve.low = curve.high = {};
    return curve;
}

void addCurve(RunReport& report, const std::string& name, const Series& series, const StepWindow& window,
              const WantedTags& wanted) {
    if (name.starts_with("tag/")) {
        const std::string tag = name.substr(4);
        report.tags.insert(std::ranges::upper_bound(report.tags, tag, naturalLess), tag);
        if (wanted && std::ranges::count(*wanted, tag) == 0)
            return;
    }
    report.curves.push_back(series.summarize(name, window));
}

Curve knotsOf(const Series& series) {
    Curve knots;
    const Index size = std::ssize(series.steps());
    const Index count = std::min<Index>(size, 256);
    for (Index knot = 0; knot < count; ++knot)
        if (const auto at = static_cast<std::size_t>(knot * (size - 1) / std::max<Index>(1, count - 1));
            std::isfinite(series.values()[at]) && (knots.mean.empty() || series.values()[at] > knots.mean.back())) {
            knots.steps.push_back(static_cast<double>(series.steps()[at]));
            knots.mean.push_back(series.values()[at]);
        }
    return knots;
}

double medianOf(std::vector<double> values) {
    std::erase_if(values, [](double value) { return std::isnan(value); });
    std::ranges::sort(values);
    return values.empty() ? 0 : values[values.size() / 2];
}

void requireSensible(const StepWindow& window) {
    constexpr int maxBuckets = 20'000;
    if (window.buckets < 1 || window.buckets > maxBuckets)
        refuse("a window has from 1 to {} buckets, not {}", maxBuckets, window.buckets);
}

} // namespace shardscope
