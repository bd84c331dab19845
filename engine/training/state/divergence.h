#pragma once

#include "engine/messages/run_config.h"

#include <ATen/core/Tensor.h>

namespace shardscope::training {

/// Training has left the finite numbers. Every rank throws it at the same point, so they can still work together.
class Divergence : public Error {
public:
    explicit Divergence(const std::string& message) : Error(Kind::Finding, message) {}
};

bool isFrozenAt(const RunConfig& config, Index step);
/// Says that training diverged, what showed it at `step`, and what to change.
std::string describeDivergence(const RunConfig& config, Index step, std::string_view symptom);

/// Takes no memory of the tensor's size.
bool allFinite(const at::Tensor& tensor);

} // namespace shardscope::training
