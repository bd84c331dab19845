#include "engine/training/state/divergence.h"

#include <cmath>

namespace shardscope::training {

bool isFrozenAt(const RunConfig& config, Index step) {
    return config.optimizer.compresses() && step >= config.optimizer.frozenFrom();
}

std::string describeDivergence(const RunConfig& config, Index step, std::string_view symptom) {
    const OptimizerConfig& optimizer = config.optimizer;
    return fmt::format("training diverged: {}. {}", symptom,
                       isFrozenAt(config, step)
                           ? fmt::format("The variance has been frozen since step {}, and the gradients may have "
                                         "outgrown it: resume from a checkpoint before that step with a higher {}",
                                         optimizer.frozenFrom(), optimizer.freezeKey())
                           : "Resume from an earlier checkpoint with a lower learning rate");
}

bool allFinite(const at::Tensor& tensor) {
    if (tensor.numel() == 0 || !tensor.is_floating_point())
        return true;
    // Both are NaN if any element is.
    const auto [least, most] = tensor.aminmax();
    return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
}

} // namespace shardscope::training
