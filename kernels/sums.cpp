#include "kernels/sums.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sums.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void addScaledFloats(const float* in, std::size_t count, double factor, double* sums) {
    std::size_t i = 0;
#if HWY_HAVE_FLOAT64
    const hn::ScalableTag<double> wide;
    const hn::Rebind<float, decltype(wide)> narrow;
    for (const std::size_t lanes = hn::Lanes(wide); i + lanes <= count; i += lanes) {
        const auto term = hn::Mul(hn::PromoteTo(wide, hn::LoadU(narrow, in + i)), hn::Set(wide, factor));
        hn::StoreU(hn::Add(hn::LoadU(wide, sums + i), term), wide, sums + i);
    }
#endif
    for (; i < count; ++i)
        sums[i] += in[i] * factor;
}

void roundScaledSums(const double* sums, std::size_t count, double factor, float* out) {
    std::size_t i = 0;
#if HWY_HAVE_FLOAT64
    const hn::ScalableTag<double> wide;
    const hn::Rebind<float, decltype(wide)> narrow;
    for (const std::size_t lanes = hn::Lanes(wide); i + lanes <= count; i += lanes)
        hn::StoreU(hn::DemoteTo(narrow, hn::Mul(hn::LoadU(wide, sums + i), hn::Set(wide, factor))), narrow, out + i);
#endif
    for (; i < count; ++i)
        out[i] = static_cast<float>(sums[i] * factor);
}

/// A strip of the right matrix stays in the cache for all rows, and four sums at once hide the additions' latency.
void addMatrixProduct(const float* left, const float* right, ProductSize size, float scale, float* out,
                      std::size_t stride) {
    const hn::ScalableTag<float> tag;
    const std::size_t lanes = hn::Lanes(tag);
    std::size_t column = 0;
    for (; column + 4 * lanes <= size.columns; column += 4 * lanes) {
        for (std::size_t row = 0; row < size.rows; ++row) {
            auto a = hn::Zero(tag), b = a, c = a, d = a;
            for (std::size_t k = 0; k < size.inner; ++k) {
                const auto factor = hn::Set(tag, left[row * size.inner + k]);
                const float* strip = right + k * size.columns + column;
                a = hn::Add(a, hn::Mul(factor, hn::LoadU(tag, strip)));
                b = hn::Add(b, hn::Mul(factor, hn::LoadU(tag, strip + lanes)));
                c = hn::Add(c, hn::Mul(factor, hn::LoadU(tag, strip + 2 * lanes)));
                d = hn::Add(d, hn::Mul(factor, hn::LoadU(tag, strip + 3 * lanes)));
            }
            float* to = out + row * stride + column;
            const auto by = hn::Set(tag, scale);
            hn::StoreU(hn::Add(hn::LoadU(tag, to), hn::Mul(a, by)), tag, to);
            hn::StoreU(hn::Add(hn::LoadU(tag, to + lanes), hn::Mul(b, by)), tag, to + lanes);
            hn::StoreU(hn::Add(hn::LoadU(tag, to + 2 * lanes), hn::Mul(c, by)), tag, to + 2 * lanes);
            hn::StoreU(hn::Add(hn::LoadU(tag, to + 3 * lanes), hn::Mul(d, by)), tag, to + 3 * lanes);
        }
    }
    for (; column < size.columns; ++column) {
        for (std::size_t row = 0; row < size.rows; ++row) {
            float sum = 0;
            for (std::size_t k = 0; k < size.inner; ++k)
                sum += left[row * size.inner + k] * right[k * size.columns + column];
            out[row * stride + column] += sum * scale;
        }
    }
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardscope::kernels {

HWY_EXPORT(addScaledFloats);
HWY_EXPORT(roundScaledSums);
HWY_EXPORT(addMatrixProduct);

void addScaled(std::span<const float> in, double factor, double* sums) {
    HWY_DYNAMIC_DISPATCH(addScaledFloats)(in.data(), in.size(), factor, sums);
}

void roundScaled(std::span<const double> sums, double factor, float* out) {
    HWY_DYNAMIC_DISPATCH(roundScaledSums)(sums.data(), sums.size(), factor, out);
}

void addProduct(const float* left, const float* right, ProductSize size, float scale, float* out, std::size_t stride) {
    HWY_DYNAMIC_DISPATCH(addMatrixProduct)(left, right, size, scale, out, stride);
}

} // namespace shardscope::kernels
#endif
