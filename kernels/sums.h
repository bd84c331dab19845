#pragma once

// These kernels average checkpoints and fold adapters. They give the same bits on every instruction set.

#include <cstddef>
#include <span>

namespace shardscope::kernels {

/// Adds `factor * in[i]` to `sums[i]`.
void addScaled(std::span<const float> in, double factor, double* sums);
/// Sets `out[i]` to `sums[i] * factor`, rounded to nearest.
void roundScaled(std::span<const double> sums, double factor, float* out);

/// The matrices of a product are row-major: `rows` x `inner` on the left, and `inner` x `columns` on the right.
struct ProductSize {
    std::size_t rows, inner, columns;
};

/// Adds `scale * (left @ right)` to `out`, whose rows lie `stride` elements apart.
void addProduct(const float* left, const float* right, ProductSize size, float scale, float* out, std::size_t stride);

} // namespace shardscope::kernels
