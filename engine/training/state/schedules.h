#pragma once

// The learning rate and the loss scale change over time by DeepSpeed's rules.

#include "engine/messages/run_config.h"

namespace shardscope::training {

/// `base` is the group's own rate. `iteration` is DeepSpeed's last_batch_iteration, which is -1 for the first update.
double learningRateAt(const SchedulerConfig& scheduler, double base, Index iteration);

struct LossScaler {
    double scale = 1;
    Index iteration = 0;
    Index lastOverflow = -1;
    int hysteresis = 1;
    Index overflowsInARow = 0;
    SHARDSCOPE_FIELDS(scale, iteration, lastOverflow, hysteresis, overflowsInARow)

    static LossScaler initial(const LossScaleConfig& config);
    /// Call this after every step that may be skipped. Returns false if it overflowed and no scale is left to try.
    [[nodiscard]] bool update(const LossScaleConfig& config, bool overflow);
};

/// How far training has come.
struct Counters {
    /// This counts the skipped steps too.
    Index steps = 0;
    Index skippedSteps = 0;
    Index samples = 0;
    /// This is the scheduler's last_batch_iteration.
    Index schedulerIteration = -1;
    LossScaler scaler;
};

} // namespace shardscope::training
