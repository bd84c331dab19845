#pragma once

// These operations compute in fp32 or better. Their results are rounded only to the type that a reader asks for, so
// a chain of them rounds once.

#include "engine/edits/operand.h"

namespace shardscope {

/// Gives zeros with the name, role and type of `like`.
Operand zerosLike(const Operand& like, Shape shape);

/// Gives the operand rounded to `dtype`, in whichever type it is then read.
Operand roundedTo(const Operand& operand, DType dtype);

/// Gives the sum of `weights[i] * operands[i]` over the sum of the weights, for a tensor of type `dtype`.
Operand weightedMean(std::vector<Operand> operands, std::vector<double> weights, DType dtype);

/// Gives `base + scale * (left @ right)`.
Operand plusProduct(const Operand& base, const Operand& left, const Operand& right, float scale);

/// Gives this many rows, each the mean of the operand's rows.
Operand meanRows(const Operand& operand, Index rows);

} // namespace shardscope
