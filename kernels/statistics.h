#pragma once

// These reductions over floats keep their sums in double precision, where no float's square overflows or vanishes.

#include <cstdint>
#include <limits>
#include <span>

namespace shardscope::kernels {

/// Everything but the counts is about the finite values. Positions are -1 where there is no such value.
struct Tally {
    std::int64_t count = 0;
    std::int64_t zeros = 0;
    std::int64_t nans = 0;
    std::int64_t infinities = 0;
    float min = std::numeric_limits<float>::infinity();
    float max = -std::numeric_limits<float>::infinity();
    double sum = 0;
    double squares = 0;
    std::int64_t minAt = -1;
    std::int64_t maxAt = -1;
    std::int64_t firstNonFinite = -1;
    std::int64_t lastNonFinite = -1;

    std::int64_t nonFinite() const { return nans + infinities; }
    std::int64_t finite() const { return count - nonFinite(); }
    /// Adds values that lie after these; their positions count from `offset`.
    void append(const Tally& later, std::int64_t offset);
};

struct Tolerance {
    float absolute = 0;
    float relative = 0;
};

/// NaN equals NaN, and 0 equals -0. Any other pair with a value that is not finite is infinitely far apart.
struct Gap {
    std::int64_t differing = 0;
    /// This counts the pairs with |a - b| > absolute + relative x |b|.
    std::int64_t beyondTolerance = 0;
    double absolute = 0;
    /// The relative difference is |a - b| / max(|a|, |b|).
    double relative = 0;
    std::int64_t absoluteAt = -1;
    std::int64_t relativeAt = -1;

    void append(const Gap& later, std::int64_t offset);
};

/// Only pairs in which both values are finite count.
struct Movement {
    /// This sums (after - before)^2.
    double change = 0;
    /// This sums before^2.
    double before = 0;

    Movement operator+(const Movement& other) const { return {change + other.change, before + other.before}; }
};

Tally tally(std::span<const float> values);
Gap gapBetween(std::span<const float> a, const float* b, Tolerance tolerance);
Movement movement(std::span<const float> before, const float* after);
/// out = m / (sqrt(v) + eps), and 0 where m is 0. `out` may be `m`.
void adamUpdate(std::span<const float> m, const float* v, float eps, float* out);

/// The references do the same, one element at a time.
namespace reference {
Tally tally(std::span<const float> values);
Gap gapBetween(std::span<const float> a, const float* b, Tolerance tolerance);
Movement movement(std::span<const float> before, const float* after);
void adamUpdate(std::span<const float> m, const float* v, float eps, float* out);
} // namespace reference

} // namespace shardscope::kernels
