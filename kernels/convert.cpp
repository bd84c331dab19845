#include "kernels/convert.h"

#include "kernels/float16.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cpp"
#include <hwy/foreach_target.h>

#include "kernels/float16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {

template <bool Bfloat>
void widen(const std::uint16_t* in, std::size_t count, float* out) {
    const std::size_t lanes = hn::Lanes(FloatTag());
    std::size_t i = 0;
    for (; i + lanes <= count; i += lanes)
        hn::StoreU(Bfloat ? loadBfloat16(in + i) : loadFloat16(in + i), FloatTag(), out + i);
    for (; i < count; ++i)
        out[i] = Bfloat ? fromBfloat16(in[i]) : fromFloat16(in[i]);
}

template <bool Bfloat>
void narrow(const float* in, std::size_t count, std::uint16_t* out) {
    const std::size_t lanes = hn::Lanes(FloatTag());
    std::size_t i = 0;
    for (; i + lanes <= count; i += lanes) {
        if constexpr (Bfloat)
            storeBfloat16(hn::LoadU(FloatTag(), in + i), out + i);
        else
            storeFloat16(hn::LoadU(FloatTag(), in + i), out + i);
    }
    for (; i < count; ++i)
        out[i] = Bfloat ? toBfloat16(in[i]) : toFloat16(in[i]);
}

void widenHalves(bool bfloat, const std::uint16_t* in, std::size_t count, float* out) {
    bfloat ? widen<true>(in, count, out) : widen<false>(in, count, out);
}

void narrowToHalves(bool bfloat, const float* in, std::size_t count, std::uint16_t* out) {
    bfloat ? narrow<true>(in, count, out) : narrow<false>(in, count, out);
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardscope::kernels {

HWY_EXPORT(widenHalves);
HWY_EXPORT(narrowToHalves);

void widenToFloats(bool bfloat, std::span<const std::uint16_t> in, float* out) {
    HWY_DYNAMIC_DISPATCH(widenHalves)(bfloat, in.data(), in.size(), out);
}

void narrowFloats(bool bfloat, std::span<const float> in, std::uint16_t* out) {
    HWY_DYNAMIC_DISPATCH(narrowToHalves)(bfloat, in.data(), in.size(), out);
}

} // namespace shardscope::kernels
#endif
