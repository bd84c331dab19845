#pragma once

#include "engine/service/context.h"
#include "engine/support/fields.h"

#include <map>

namespace shardscope {

/// The operations by name. Each takes and returns JSON, and throws Error.
using Operations = std::map<std::string, std::function<Json(const Json&, Context&)>>;

/// Returns all that `shardscope serve` offers.
Operations servedOperations();

/// Answers requests side by side until `input` ends and all are answered, or until nobody reads `output` any more.
void serve(const Operations& operations, int input, int output);

} // namespace shardscope
