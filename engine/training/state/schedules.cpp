#include "engine/training/state/schedules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardscope::training {

double learningRateAt(const SchedulerConfig& scheduler, double base, Index iteration) {
    using enum SchedulerKind;
    if (scheduler.kind == Constant)
        return base;
    if (iteration < 0)
        return scheduler.kind == WarmupCosineLr ? 0 : scheduler.warmupMinLr;
    const auto at = static_cast<double>(iteration);
    const auto warmup = static_cast<double>(std::max<Index>(2, scheduler.warmupNumSteps));
    const auto total = static_cast<double>(scheduler.totalNumSteps);
    const double rise = scheduler.linearWarmup ? at / warmup : std::log(at + 1) / std::log(warmup);
    const double decaySteps = std::max(1.0, total - warmup);
    if (scheduler.kind == WarmupCosineLr) {
        if (at < warmup)
            return base * std::lerp(scheduler.warmupMinRatio, 1.0, rise);
        const double angle = std::numbers::pi * std::min(1.0, (at - warmup + 1) / decaySteps);
        return base * std::lerp(scheduler.cosMinRatio, 1.0, (1 + std::cos(angle)) / 2);
    }
    const double later = scheduler.kind == WarmupDecayLr ? std::max(0.0, (total - at) / decaySteps) : 1;
    return std::lerp(scheduler.warmupMinLr, scheduler.warmupMaxLr.value_or(base), at < warmup ? rise : later);
}

LossScaler LossScaler::initial(const LossScaleConfig& config) {
    return {.scale = config.fixed > 0 ? config.fixed : std::ldexp(1.0, config.initialPower),
            .hysteresis = config.hysteresis};
}

bool LossScaler::update(const LossScaleConfig& config, bool overflow) {
    constexpr Index patienceWithFixedScale = 32;
    overflowsInARow = overflow ? overflowsInARow + 1 : 0;
    if (config.fixed > 0)
        return overflowsInARow < patienceWithFixedScale;
    if (overflow) {
        if (hysteresis > 1)
            --hysteresis;
        else if (scale <= config.minimum)
            return false;
        else
            scale = std::max(scale / 2, config.minimum);
        lastOverflow = iteration;
    } else {
        const Index stable = iteration - lastOverflow - 1;
        const bool grows = stable > 0 && stable % config.window == 0;
        if (grows || config.consecutiveHysteresis)
            hysteresis = config.hysteresis;
        if (grows)
            scale *= 2;
    }
    ++iteration;
    return true;
}

} // namespace shardscope::training
