#include "engine/edits/precision.h"

#include "engine/edits/tensor_list.h"

namespace shardscope {
namespace {

bool isTrainingType(DType type) {
    return type == DType::F32 || type == DType::BF16 || type == DType::F16;
}

/// Only a key that is there changes, or one that is switched on.
py::Value withSwitch(const py::Value& config, std::string_view section, bool isOn) {
    if (!isOn && !config[section].isMapping())
        return config;
    return config.with(section, (config[section].isMapping() ? config[section] : py::makeDict()).with("enabled", isOn));
}

} // namespace

DType trainingPrecisionOf(const Layout& layout) {
    // A run in 16 bits may keep a few parameters in fp32, and one in fp32 a frozen base model in 16 bits.
    const bool trains = std::ranges::count(layout.tensors, TensorKind::Trainable, &Tensor::kind) > 0;
    for (const Tensor& tensor : layout.tensors)
        if (const DType type = tensor.weightType();
            tensor.kind == (trains ? TensorKind::Trainable : TensorKind::Unknown) && isTrainingType(type) &&
            type != DType::F32)
            return type;
    return DType::F32;
}

void setTrainingPrecision(Layout& layout, DType precision) {
    const bool changes = trainingPrecisionOf(layout) != precision;
    for (Tensor& tensor : layout.tensors) {
        if (tensor.kind == TensorKind::Buffer || tensor.kind == TensorKind::Nameless ||
            !isTrainingType(tensor.weightType()) || tensor.weightType() == precision)
            continue;
        tensor.precision = precision;
        // The new weights are rounded from the masters, as the run itself would do, and not from the old weights.
        if (const Content* weight = tensor.find(role::weight); weight && tensor.find(role::master)) {
            markRedundant(layout, *weight);
            tensor.contents.erase(tensor.contents.begin() + (weight - tensor.contents.data()));
        }
    }
    if (!changes)
        return;
    // DeepSpeed replaces the run's loss scaler with the saved one, and only fp16 needs one that scales.
    TrainingState& state = layout.state;
    state.lossScale.reset();
    state.lossScaler = {};
    if (const py::Value config = state.other["ds_config"]; config.isMapping())
        state.other = state.other.with("ds_config", withSwitch(withSwitch(config, "bf16", precision == DType::BF16),
                                                               "fp16", precision == DType::F16));
}

} // namespace shardscope
