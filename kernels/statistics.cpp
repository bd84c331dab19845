#include "kernels/statistics.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/statistics.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h comes first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Doubles = hn::ScalableTag<double>;
using NarrowFloats = hn::Rebind<float, Doubles>;

constexpr float infinity = std::numeric_limits<float>::infinity();
/// Positions are looked for afterwards, and only in the block that holds the extreme.
constexpr std::size_t blockSize = 4096;

HWY_INLINE hn::Vec<Doubles> loadWide(const float* from) {
    return hn::PromoteTo(Doubles(), hn::LoadU(NarrowFloats(), from));
}

template <class Tag>
HWY_INLINE hn::Mask<Tag> isFinite(Tag d, hn::Vec<Tag> values) {
    return hn::Lt(hn::Abs(values), hn::Set(d, infinity));
}

HWY_INLINE double sumOf(hn::Vec<Doubles> values) {
    return hn::GetLane(hn::SumOfLanes(Doubles(), values));
}

/// Unless it is `Careful`, a value that is not finite spoils the result, which then shows in `squares`.
template <bool Careful>
Tally tallyBlock(const float* values, std::size_t count) {
    const Floats d;
    auto low = hn::Set(d, infinity);
    auto high = hn::Set(d, -infinity);
    auto sum = hn::Zero(Doubles());
    auto squares = sum;
    std::size_t zeros = 0;
    std::size_t finite = 0;
    std::size_t numbers = 0;
    for (std::size_t i = 0; i < count; i += hn::Lanes(d)) {
        const auto x = hn::LoadU(d, values + i);
        zeros += hn::CountTrue(d, hn::Eq(x, hn::Zero(d)));
        auto first = loadWide(values + i);
        auto second = hn::Lanes(d) > 1 ? loadWide(values + i + hn::Lanes(Doubles())) : hn::Zero(Doubles());
        if constexpr (Careful) {
            const auto good = isFinite(d, x);
            finite += hn::CountTrue(d, good);
            numbers += hn::CountTrue(d, hn::Eq(x, x));
            low = hn::Min(low, hn::IfThenElse(good, x, low));
            high = hn::Max(high, hn::IfThenElse(good, x, high));
            first = hn::IfThenElseZero(isFinite(Doubles(), first), first);
            second = hn::IfThenElseZero(isFinite(Doubles(), second), second);
        } else {
            low = hn::Min(low, x);
            high = hn::Max(high, x);
        }
        sum = hn::Add(sum, hn::Add(first, second));
        squares = hn::Add(squares, hn::MulAdd(first, first, hn::Mul(second, second)));
    }
    Tally block{.count = static_cast<std::int64_t>(count), .zeros = static_cast<std::int64_t>(zeros)};
    block.min = hn::GetLane(hn::MinOfLanes(d, low));
    block.max = hn::GetLane(hn::MaxOfLanes(d, high));
    block.sum = sumOf(sum);
    block.squares = sumOf(squares);
    block.minAt = block.maxAt = 0;
    if constexpr (Careful) {
        block.nans = static_cast<std::int64_t>(count - numbers);
        block.infinities = static_cast<std::int64_t>(numbers - finite);
        block.firstNonFinite = 0;
        block.lastNonFinite = block.count - 1;
    }
    return block;
}

/// `value` must occur in a full vector at or after `from`.
std::int64_t positionOf(float value, const float* values, std::int64_t from) {
    const Floats d;
    for (;; from += static_cast<std::int64_t>(hn::Lanes(d)))
        if (const auto lane = hn::FindFirstTrue(d, hn::Eq(hn::LoadU(d, values + from), hn::Set(d, value))); lane >= 0)
            return from + lane;
}

/// Gives up, with a `differing` of -1, if a value is not finite.
Gap gapInBlock(const float* a, const float* b, std::size_t count, Tolerance tolerance) {
    const Floats d;
    auto absolute = hn::Zero(d);
    auto relative = absolute;
    std::size_t equal = 0;
    std::size_t beyond = 0;
    for (std::size_t i = 0; i < count; i += hn::Lanes(d)) {
        const auto x = hn::LoadU(d, a + i);
        const auto y = hn::LoadU(d, b + i);
        const auto gap = hn::Abs(hn::Sub(x, y));
        if (!hn::AllTrue(d, isFinite(d, gap)))
            return {.differing = -1};
        const auto same = hn::Eq(x, y);
        equal += hn::CountTrue(d, same);
        const auto allowed =
            hn::Add(hn::Set(d, tolerance.absolute), hn::Mul(hn::Set(d, tolerance.relative), hn::Abs(y)));
        beyond += hn::CountTrue(d, hn::Gt(gap, allowed));
        absolute = hn::Max(absolute, gap);
        relative = hn::Max(relative, hn::IfThenZeroElse(same, hn::Div(gap, hn::Max(hn::Abs(x), hn::Abs(y)))));
    }
    return {static_cast<std::int64_t>(count - equal),
            static_cast<std::int64_t>(beyond),
            hn::GetLane(hn::MaxOfLanes(d, absolute)),
            hn::GetLane(hn::MaxOfLanes(d, relative)),
            0,
            0};
}

std::size_t inFullVectors(std::size_t count) {
    return count - count % hn::Lanes(Floats());
}

} // namespace

void tallyValues(std::span<const float> values, Tally& total) {
    const std::size_t bulk = inFullVectors(values.size());
    for (std::size_t i = 0; i < bulk; i += blockSize) {
        const std::size_t count = std::min(blockSize, bulk - i);
        const Tally block = tallyBlock<false>(&values[i], count);
        total.append(std::isfinite(block.squares) ? block : tallyBlock<true>(&values[i], count), total.count);
    }
    if (total.finite() > 0) {
        total.minAt = positionOf(total.min, values.data(), total.minAt);
        total.maxAt = positionOf(total.max, values.data(), total.maxAt);
    }
    if (total.nonFinite() > 0) {
        while (std::isfinite(values[total.firstNonFinite]))
            ++total.firstNonFinite;
        while (std::isfinite(values[total.lastNonFinite]))
            --total.lastNonFinite;
    }
    total.append(reference::tally(values.subspan(bulk)), total.count);
}

void findGap(std::span<const float> a, const float* b, Tolerance tolerance, Gap& total) {
    const std::size_t bulk = inFullVectors(a.size());
    const auto exactGapFrom = [&](std::size_t begin, std::size_t count) {
        return reference::gapBetween(a.subspan(begin, std::min(count, a.size() - begin)), b + begin, tolerance);
    };
    constexpr std::size_t gapBlockSize = 512;
    for (std::size_t i = 0; i < bulk; i += gapBlockSize) {
        const std::size_t count = std::min(gapBlockSize, bulk - i);
        Gap block = gapInBlock(&a[i], b + i, count, tolerance);
        if (block.differing < 0) {
            block = exactGapFrom(i, count);
            block.absoluteAt = block.relativeAt = 0;
        }
        total.append(block, static_cast<std::int64_t>(i));
    }
    if (total.differing > 0) {
        total.absoluteAt += exactGapFrom(total.absoluteAt, std::min(gapBlockSize, bulk - total.absoluteAt)).absoluteAt;
        total.relativeAt += exactGapFrom(total.relativeAt, std::min(gapBlockSize, bulk - total.relativeAt)).relativeAt;
    }
    total.append(exactGapFrom(bulk, gapBlockSize), static_cast<std::int64_t>(bulk));
}

Movement sumMovement(std::span<const float> before, const float* after) {
    const Doubles d;
    const std::size_t bulk = inFullVectors(before.size());
    auto change = hn::Zero(d);
    auto size = change;
    for (std::size_t i = 0; i < bulk; i += hn::Lanes(d)) {
        const auto from = loadWide(&before[i]);
        const auto step = hn::Sub(loadWide(after + i), from);
        const auto good = isFinite(d, step);
        change = hn::Add(change, hn::IfThenElseZero(good, hn::Mul(step, step)));
        size = hn::Add(size, hn::IfThenElseZero(good, hn::Mul(from, from)));
    }
    return reference::movement(before.subspan(bulk), after + bulk) + Movement{sumOf(change), sumOf(size)};
}

void divideMoments(std::span<const float> m, const float* v, float eps, float* out) {
    const Floats d;
    const std::size_t bulk = inFullVectors(m.size());
    for (std::size_t i = 0; i < bulk; i += hn::Lanes(d)) {
        const auto mean = hn::LoadU(d, &m[i]);
        const auto update = hn::Div(mean, hn::Add(hn::Sqrt(hn::LoadU(d, v + i)), hn::Set(d, eps)));
        hn::StoreU(hn::IfThenZeroElse(hn::Eq(mean, hn::Zero(d)), update), d, out + i);
    }
    reference::adamUpdate(m.subspan(bulk), v + bulk, eps, out + bulk);
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardscope::kernels {

HWY_EXPORT(tallyValues);
HWY_EXPORT(findGap);
HWY_EXPORT(sumMovement);
HWY_EXPORT(divideMoments);

Tally tally(std::span<const float> values) {
    Tally total;
    HWY_DYNAMIC_DISPATCH(tallyValues)(values, total);
    return total;
}

Gap gapBetween(std::span<const float> a, const float* b, Tolerance tolerance) {
    Gap total;
    HWY_DYNAMIC_DISPATCH(findGap)(a, b, tolerance, total);
    return total;
}

Movement movement(std::span<const float> before, const float* after) {
    return HWY_DYNAMIC_DISPATCH(sumMovement)(before, after);
}

void adamUpdate(std::span<const float> m, const float* v, float eps, float* out) {
    HWY_DYNAMIC_DISPATCH(divideMoments)(m, v, eps, out);
}

} // namespace shardscope::kernels
#endif
