#include "engine/formats/deepspeed/loss_scaler.h"

namespace shardscope::deepspeed {

py::Value makeLossScaler(const LossScale& scale) {
    py::Items attributes{{"cur_scale", scale.scale}, {"dynamic", scale.dynamic}};
    if (scale.dynamic)
        attributes.insert(attributes.end(), {{"cur_iter", scale.iteration},
                                             {"last_overflow_iter", scale.lastOverflow},
                                             {"scale_factor", scale.factor},
                                             {"scale_window", scale.window},
                                             {"min_scale", scale.minimum},
                                             {"delayed_shift", scale.delayedShift},
                                             {"cur_hysteresis", scale.hysteresis},
                                             {"consecutive_hysteresis", scale.consecutiveHysteresis},
                                             {"raise_error_at_min_scale", true},
                                             {"dtype", py::makeGlobal("torch", "float16")}});
    return py::makeInstance("deepspeed.runtime.fp16.loss_scaler", scale.dynamic ? "DynamicLossScaler" : "LossScaler",
                            py::makeDict(std::move(attributes)));
}

LossScale lossScaleOf(const py::Value& saved) {
    LossScale scale{.dynamic = saved.className().ends_with("DynamicLossScaler") || saved["dynamic_loss_scale"].truth()};
    const auto read = [&]<class T>(std::string_view key, T& value) {
        if (const std::optional<double> number = py::scalarOf(saved[key]);
            number && (std::is_floating_point_v<T> || std::abs(*number) < 0x1p62))
            value = static_cast<T>(*number);
    };
    read("cur_scale", scale.scale);
    read("cur_iter", scale.iteration);
    read("last_overflow_iter", scale.lastOverflow);
    read("scale_factor", scale.factor);
    read("scale_window", scale.window);
    read("min_scale", scale.minimum);
    read("delayed_shift", scale.delayedShift);
    read("cur_hysteresis", scale.hysteresis);
    scale.consecutiveHysteresis = saved["consecutive_hysteresis"].truth();
    return scale;
}

} // namespace shardscope::deepspeed
