// These Highway twins of kernels/float16.h are compiled once per target. A 16-bit value travels in the low half of a
// 32-bit lane. Highway 1.0's own DemoteTo truncates, and its PromoteTo mishandles infinities on some targets.

#if defined(SHARDSCOPE_KERNELS_FLOAT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDSCOPE_KERNELS_FLOAT16_INL_H
#undef SHARDSCOPE_KERNELS_FLOAT16_INL_H
#else
#define SHARDSCOPE_KERNELS_FLOAT16_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using HalfTag = hn::Rebind<std::uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

HWY_INLINE Ints loadHalves(const std::uint16_t* from) {
    return hn::PromoteTo(IntTag(), hn::LoadU(HalfTag(), from));
}

HWY_INLINE void storeHalves(Ints halves, std::uint16_t* to) {
    hn::StoreU(hn::DemoteTo(HalfTag(), hn::And(halves, hn::Set(IntTag(), 0xFFFF))), HalfTag(), to);
}

HWY_INLINE Floats loadBfloat16(const std::uint16_t* from) {
    return hn::BitCast(FloatTag(), hn::ShiftLeft<16>(loadHalves(from)));
}

HWY_INLINE void storeBfloat16(Floats values, std::uint16_t* to) {
    const IntTag d;
    const Ints bits = hn::BitCast(d, values);
    const Ints odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
    const Ints rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(d, 0x7FFF)), odd));
    const auto isNan = hn::Gt(hn::And(bits, hn::Set(d, 0x7FFFFFFF)), hn::Set(d, 0x7F800000));
    storeHalves(hn::IfThenElse(isNan, hn::Set(d, 0x7FC0), rounded), to);
}

HWY_INLINE Floats loadFloat16(const std::uint16_t* from) {
    const IntTag d;
    const FloatTag f;
    const Ints halves = loadHalves(from);
    const Ints magnitude = hn::And(halves, hn::Set(d, 0x7FFF));
    const Ints shifted = hn::ShiftLeft<13>(magnitude);
    const Ints subnormal = hn::BitCast(d, hn::Mul(hn::ConvertTo(f, magnitude), hn::Set(f, 0x1p-24F)));
    Ints bits =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, 0x0400)), subnormal, hn::Add(shifted, hn::Set(d, 112 << 23)));
    bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(d, 0x7BFF)), hn::Or(shifted, hn::Set(d, 0x7F800000)), bits);
    return hn::BitCast(f, hn::Or(bits, hn::ShiftLeft<16>(hn::And(halves, hn::Set(d, 0x8000)))));
}

HWY_INLINE void storeFloat16(Floats values, std::uint16_t* to) {
    const IntTag d;
    const FloatTag f;
    const Ints bits = hn::BitCast(d, values);
    const Ints magnitude = hn::And(bits, hn::Set(d, 0x7FFFFFFF));
    const Ints odd = hn::And(hn::ShiftRight<13>(magnitude), hn::Set(d, 1));
    const Ints normal = hn::ShiftRight<13>(hn::Add(hn::Add(magnitude, hn::Set(d, 0xFFF - (112 << 23))), odd));
    const Floats oneHalf = hn::Set(f, 0.5F);
    const Ints subnormal =
        hn::Sub(hn::BitCast(d, hn::Add(hn::BitCast(f, magnitude), oneHalf)), hn::BitCast(d, oneHalf));
    Ints half = hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, 113 << 23)), subnormal, normal);
    half = hn::IfThenElse(hn::Gt(magnitude, hn::Set(d, (143 << 23) - 1)), hn::Set(d, 0x7C00), half);
    half = hn::IfThenElse(hn::Gt(magnitude, hn::Set(d, 0x7F800000)), hn::Set(d, 0x7E00), half);
    storeHalves(hn::Or(half, hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 0x8000))), to);
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
