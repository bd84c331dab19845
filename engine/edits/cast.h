#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

/// Gives the content in another type. Reading it fails where a finite value would become infinite. The tensor and the
/// content must outlive the result.
Content castTo(DType dtype, const Tensor& tensor, const Content& content);

} // namespace shardscope
