#pragma once

// A checkpoint opens as it is stored, with codes and scales as tensors of their own. This edit gives the weights that
// they stand for.

#include "engine/layout/layout.h"

namespace shardscope {

namespace finding {
/// This note says that the layout's quantized weights are computed.
inline constexpr std::string_view dequantized = "dequantized";
/// The tensors of these warnings are still codes: their meaning is not known, or their scales do not fit them.
inline constexpr std::string_view unknownQuantization = "unknown_quantization";
inline constexpr std::string_view damagedQuantization = "damaged_quantization";
} // namespace finding

/// Which scales stay in the layout as tensors. Those of activations and of the key-value cache belong to no weight.
enum class KeptScales { All, OfActivations, None };

/// Reads only the few bytes in which bitsandbytes describes each weight. Returns nothing if no weight is quantized.
std::optional<Layout> dequantized(const Layout& layout, KeptScales kept);

bool hasFinding(const Layout& layout, std::string_view code);
/// Returns the warning about weights that are still codes, or null if there is none.
const Finding* whyStillQuantized(const Layout& dequantized);

/// Implements `merge --dtype`, and refuses a model of which some weight would stay quantized.
std::shared_ptr<const Layout> fullyDequantized(std::shared_ptr<const Layout> layout);

} // namespace shardscope
