#pragma once

#include "engine/containers/python_value.h"

namespace shardscope::deepspeed {

/// The attributes of DeepSpeed's LossScaler and DynamicLossScaler, with its defaults.
struct LossScale {
    double scale = 1;
    bool dynamic = false;
    Index iteration = 0;
    Index lastOverflow = -1;
    double factor = 2;
    Index window = 1000;
    double minimum = 1;
    Index delayedShift = 2;
    Index hysteresis = 2;
    bool consecutiveHysteresis = false;
};

/// The instance is complete, because DeepSpeed puts the unpickled object in the place of its own.
py::Value makeLossScaler(const LossScale& scale);
/// Reads a scaler of any release, or the state dict of a wrapper without ZeRO, which has the same keys.
LossScale lossScaleOf(const py::Value& saved);

} // namespace shardscope::deepspeed
