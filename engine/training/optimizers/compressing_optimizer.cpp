#include "engine/training/optimizers/compressing_optimizer.h"

#include "engine/training/state/device.h"

#include <ATen/ops/stack.h>

namespace shardscope::training {
namespace {

std::vector<const Parameter*> compressedParameters(const ModelState& state) {
    const bool staged = state.config.zero.stage > (state.config.optimizer.kind == OptimizerKind::OneBitAdam ? 1 : 0);
    if (staged || state.config.moe.experts > 0)
        refuse("1-bit optimizers need each rank's full gradient: a dense model at stage 0, or 1-bit Adam at stage 1");
    std::vector<const Parameter*> parameters;
    for (const FlatGroup& group : state.groups)
        if (!state.settings[group.source].nonFreeze)
            parameters.insert(parameters.end(), group.members.begin(), group.members.end());
    return parameters;
}

void applyMask(const MaskConfig& mask, at::Tensor keep) {
    if (mask.rows)
        keep = keep.slice(0, mask.rows->first, mask.rows->second);
    if (mask.columns)
        keep = keep.slice(-1, mask.columns->first, mask.columns->second);
    keep.zero_();
}

} // namespace

CompressingOptimizer::CompressingOptimizer(ModelState& state, CompressedMean::Scheme scheme)
    : Optimizer(state), m_compressed(compressedParameters(state)), m_mean(state, m_compressed, scheme),
      m_masks(state.parameters.size()) {
    m_counter = 1;
}

void CompressingOptimizer::warmUp(const FlatGroup& group, const StepInputs& inputs) const {
    run(adamStep(group, group.gradientShard, inputs, true));
}

FreezeEvent CompressingOptimizer::findMasks() {
    const bool partitioned = m_state.config.zero.stage > 0;
    const Index lastWarmUp = m_config.kind == OptimizerKind::ZeroOneAdam ? m_config.varFreezeStep
                                                                         : std::max<Index>(1, m_config.freezeStep - 1);
    FreezeEvent event{lastWarmUp, std::vector<Index>(m_state.parameters.size())};
    for (const FlatGroup& group : m_state.groups) {
        if (settingsOf(group).nonFreeze)
            continue;
        const at::Tensor keep = group.master.new_ones(group.gradients.sizes(), at::kByte);
        if (m_config.autoMask) {
            const Index shardBegin = partitioned ? group.replicas.rank() * group.shardSize : 0;
            keep.narrow(0, shardBegin, group.shardSize)
                .copy_(group.expAvgSq.gt(settingsOf(group).epsilon * settingsOf(group).epsilon));
            if (partitioned)
                group.gather(keep, maxCollectiveElements);
        }
        std::vector<at::Tensor> kept;
        for (const Parameter* member : group.members) {
            for (const MaskConfig& mask : m_config.masks)
                if (mask.parameters.matches(member->name))
                    applyMask(mask, member->inFull(keep).view(member->tensor.sizes()));
            kept.push_back(member->inFull(keep).count_nonzero());
        }
        const at::Tensor counts = at::stack(kept).cpu();
        const Index* count = counts.data_ptr<Index>();
        for (const Parameter* member : group.members) {
            event.masked[member->index] = member->size - *count++;
            m_masks[member->index] = event.masked[member->index] > 0 ? member->inFull(keep).clone() : at::Tensor();
        }
    }
    return event;
}

std::optional<VarianceEvent> CompressingOptimizer::measureVariance(const StepInputs& inputs) const {
    if (!inputs.diagnose)
        return std::nullopt;
    const at::Tensor total = m_state.groups.front().master.new_zeros({1});
    for (const FlatGroup& group : m_state.groups)
        total.add_(group.expAvgSq.sum());
    if (m_state.config.zero.stage > 0)
        m_state.world.sum(total);
    return VarianceEvent{.norm = total.item<double>()};
}

const std::uint8_t* CompressingOptimizer::maskOf(const Parameter& parameter, Index from) const {
    const at::Tensor& mask = m_masks[parameter.index];
    return mask.defined() ? mask.data_ptr<std::uint8_t>() + from : nullptr;
}

ExtraState CompressingOptimizer::extraState() const {
    ExtraState extra;
    m_mean.describe(extra);
    // The masks are saved only for the inspector. A resumed run finds them again, from the same variance.
    for (const Parameter* parameter : m_compressed)
        if (const at::Tensor& mask = m_masks[parameter->index]; mask.defined() && m_state.world.rank() == 0)
            extra.local.push_back({"exp_avg_mask." + parameter->name, mask.view(parameter->tensor.sizes())});
    return extra;
}

Index CompressingOptimizer::bufferBytes() const {
    return m_mean.bytes() + bytesIn(m_masks);
}

Index CompressingOptimizer::bytesIn(const std::vector<at::Tensor>& tensors) {
    Index bytes = 0;
    for (const at::Tensor& tensor : tensors)
        bytes += tensor.defined() ? tensor.numel() * tensor.element_size() : 0;
    return bytes;
}

} // namespace shardscope::training
