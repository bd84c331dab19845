#include "kernels/statistics.h"

#include <algorithm>
#include <cmath>

namespace shardscope::kernels {

void Tally::append(const Tally& later, std::int64_t offset) {
    count += later.count;
    zeros += later.zeros;
    nans += later.nans;
    infinities += later.infinities;
    sum += later.sum;
    squares += later.squares;
    if (later.min < min) {
        min = later.min;
        minAt = offset + later.minAt;
    }
    if (later.max > max) {
        max = later.max;
        maxAt = offset + later.maxAt;
    }
    if (later.firstNonFinite >= 0) {
        firstNonFinite = firstNonFinite < 0 ? offset + later.firstNonFinite : firstNonFinite;
        lastNonFinite = offset + later.lastNonFinite;
    }
}

void Gap::append(const Gap& later, std::int64_t offset) {
    differing += later.differing;
    beyondTolerance += later.beyondTolerance;
    if (later.absolute > absolute) {
        absolute = later.absolute;
        absoluteAt = offset + later.absoluteAt;
    }
    if (later.relative > relative) {
        relative = later.relative;
        relativeAt = offset + later.relativeAt;
    }
}

namespace reference {

Tally tally(std::span<const float> values) {
    Tally total;
    for (const float value : values) {
        Tally one{.count = 1};
        if (std::isfinite(value)) {
            one.zeros = value == 0 ? 1 : 0;
            one.min = one.max = value;
            one.minAt = one.maxAt = 0;
            one.sum = value;
            one.squares = one.sum * one.sum;
        } else {
            (std::isnan(value) ? one.nans : one.infinities) = 1;
            one.firstNonFinite = one.lastNonFinite = 0;
        }
        total.append(one, total.count);
    }
    return total;
}

Gap gapBetween(std::span<const float> a, const float* b, Tolerance tolerance) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    Gap total;
    for (std::size_t i = 0; i < a.size(); ++i) {
        if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])))
            continue;
        Gap one{1, 1, infinity, infinity, 0, 0};
        if (std::isfinite(a[i]) && std::isfinite(b[i])) {
            const float gap = std::abs(a[i] - b[i]);
            one.absolute = gap;
            one.relative = gap / std::max(std::abs(a[i]), std::abs(b[i]));
            one.beyondTolerance = gap > tolerance.absolute + tolerance.relative * std::abs(b[i]) ? 1 : 0;
        }
        total.append(one, static_cast<std::int64_t>(i));
    }
    return total;
}

Movement movement(std::span<const float> before, const float* after) {
    Movement total;
    for (std::size_t i = 0; i < before.size(); ++i) {
        if (std::isfinite(before[i]) && std::isfinite(after[i])) {
            const double from = before[i];
            total.change += (after[i] - from) * (after[i] - from);
            total.before += from * from;
        }
    }
    return total;
}

void adamUpdate(std::span<const float> m, const float* v, float eps, float* out) {
    for (std::size_t i = 0; i < m.size(); ++i)
        out[i] = m[i] == 0 ? 0 : m[i] / (std::sqrt(v[i]) + eps);
}

} // namespace reference
} // namespace shardscope::kernels
