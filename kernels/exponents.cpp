#include "kernels/exponents.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/exponents.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h comes first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

/// Adding one to a full exponent carries into the bit above it, which is the sign's.
bool findFullExponent(std::span<const std::byte> elements, std::uint64_t exponents) {
    const hn::ScalableTag<std::uint64_t> d;
    const std::size_t width = hn::Lanes(d) * sizeof(std::uint64_t);
    const auto mask = hn::Set(d, exponents);
    const auto ones = hn::Set(d, exponents & ~(exponents << 1));
    const auto carriesAt = [&](std::size_t at) HWY_ATTR {
        return hn::Add(hn::And(hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(&elements[at])), mask), ones);
    };
    auto carries = hn::Zero(d);
    std::size_t at = 0;
    for (; at + 4 * width <= elements.size(); at += 4 * width)
        carries = hn::Or(carries, hn::Or(hn::Or(carriesAt(at), carriesAt(at + width)),
                                         hn::Or(carriesAt(at + 2 * width), carriesAt(at + 3 * width))));
    return !hn::AllTrue(d, hn::Eq(hn::AndNot(mask, carries), hn::Zero(d))) ||
           reference::anyFullExponent(elements.subspan(at), exponents);
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardscope::kernels {

HWY_EXPORT(findFullExponent);

bool anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents) {
    return HWY_DYNAMIC_DISPATCH(findFullExponent)(elements, exponents);
}

bool reference::anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents) {
    const std::uint64_t ones = exponents & ~(exponents << 1);
    for (std::size_t at = 0; at < elements.size(); at += sizeof exponents) {
        std::uint64_t word = 0;
        std::memcpy(&word, &elements[at], std::min(sizeof word, elements.size() - at));
        if ((((word & exponents) + ones) & ~exponents) != 0)
            return true;
    }
    return false;
}

} // namespace shardscope::kernels
#endif
