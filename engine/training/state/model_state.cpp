#include "engine/training/state/model_state.h"

#include "engine/formats/deepspeed/names.h"
#include "engine/support/text.h"
#include "engine/training/state/device.h"

#include <ATen/ops/zeros.h>

#include <unordered_map>

namespace shardscope::training {

kernels::State FlatGroup::stateAt(Index from) const {
    return {master.data_ptr<float>() + from, expAvg.data_ptr<float>() + from, expAvgSq.data_ptr<float>() + from,
            master.is_same(weightShard) ? kernels::Numbers() : numbersOf(weightShard, from)};
}

std::vector<Index> FlatGroup::countsIn(Range range) const {
    std::vector<Index> counts;
    for (Index replica = 0; replica < replicas.size(); ++replica)
        counts.push_back(intersect(range, {replica * shardSize, (replica + 1) * shardSize}).size());
    return counts;
}

void FlatGroup::gather(const at::Tensor& full, Index bucketSize) const {
    // The gather works in place, so a small bucket would save no memory and only add messages.
    const Index step = std::clamp(bucketSize, Index{1} << 26, maxCollectiveElements);
    for (Index begin = 0; begin < full.numel(); begin += step) {
        const Range range{begin, std::min(begin + step, full.numel())};
        replicas.run({Collective::Kind::AllGather, full.narrow(0, begin, range.size()), countsIn(range)},
                     Purpose::Training);
    }
}

ModelState::ModelState(const ModelParts& model, const RunConfig& runConfig, const Cluster& cluster,
                       const Initializer& initial)
    : config(runConfig), world(cluster.world()), device(cluster.device()), buffers(model.buffers) {
    const c10::NoGradGuard noGrad;
    collect(model);
    formGroups();
    for (FlatGroup& group : groups)
        allocate(group);
    for (auto* list : {&parameters, &frozen})
        for (Parameter& parameter : *list)
            adopt(parameter, initial);
    for (const NamedTensor& buffer : buffers) {
        const bool floating = buffer.tensor.is_floating_point();
        buffer.tensor.set_data(
            buffer.tensor.to(device, floating ? scalarTypeOf(config.precision) : buffer.tensor.scalar_type())
                .contiguous());
        world.broadcastFromFirst(buffer.tensor.view(-1).view(at::kByte));
    }
}

void ModelState::collect(const ModelParts& model) {
    std::unordered_map<const void*, Parameter*> known;
    for (const auto& [name, tensor] : model.parameters) {
        Parameter*& first = known[tensor.unsafeGetTensorImpl()];
        if (first != nullptr) {
            first->aliases.push_back(name);
            continue;
        }
        if (!tensor.is_floating_point())
            refuse("parameter {} is not floating-point; register it as a buffer", name);
        std::deque<Parameter>& list = tensor.requires_grad() ? parameters : frozen;
        first = &list.emplace_back(Parameter{name, {}, tensor, tensor.numel(), list.size()});
    }
    if (parameters.empty())
        refuse("the model has no trainable parameters");
}

void ModelState::formGroups() {
    const OptimizerConfig& optimizer = config.optimizer;
    std::vector<std::vector<Parameter*>> configured(optimizer.groups.size() + 1);
    for (Parameter& parameter : parameters)
        configured[optimizer.groupOf(parameter.name)].push_back(&parameter);

    const bool spread = config.moe.experts > 0;
    if (spread && config.zero.stage != 1 && config.zero.stage != 2)
        refuse("experts need ZeRO stage 1 or 2");
    const Communicator expertReplicas = spread ? world.split(world.rank() % config.moe.epSize) : world;
    std::deque<FlatGroup> expertGroups;
    for (std::size_t at = 0; at < configured.size(); ++at) {
        if (configured[at].empty())
            continue;
        const GroupConfig given = at == 0 ? GroupConfig() : optimizer.groups[at - 1];
        const std::size_t source = settings.size();
        settings.push_back({given.learningRate.value_or(optimizer.learningRate),
                            given.weightDecay.value_or(optimizer.weightDecay), given.nonFreeze});
        for (Parameter* parameter : configured[at]) {
            const bool expert = spread && deepspeed::expertNameOf(parameter->name);
            std::deque<FlatGroup>& list = expert ? expertGroups : groups;
            if (list.empty() || list.back().source != source ||
                (expert && list.back().size + parameter->size > config.moe.maxGroupSize))
                list.push_back({expert ? expertReplicas : world, source, expert});
            list.back().members.push_back(parameter);
            list.back().size += parameter->size;
        }
    }
    groups.insert(groups.end(), expertGroups.begin(), expertGroups.end());
}

Range ModelState::ownedBy(const Parameter& parameter, int replica) const {
    const Range all{0, parameter.size};
    if (config.zero.stage == 0)
        return all;
    const bool eachByItself = config.zero.stage == 3;
    const Index share =
        eachByItself ? ceilDiv(parameter.size, parameter.group->replicas.size()) : parameter.group->shardSize;
    const Index begin = replica * share - (eachByItself ? 0 : parameter.offset);
    return {std::clamp(begin, all.begin, all.end), std::clamp(begin + share, all.begin, all.end)};
}

void ModelState::allocate(FlatGroup& group) const {
    const int stage = config.zero.stage;
    const Index parts = stage == 0 ? 1 : group.replicas.size();
    Index end = 0;
    for (Parameter* parameter : group.members) {
        parameter->group = &group;
        parameter->offset = end;
        end += stage == 3 ? ceilDiv(parameter->size, parts) : parameter->size;
    }
    group.shardSize = stage == 0 || stage == 3 ? end : roundUp(end, 2 * parts) / parts;
    const Index shardBegin = stage == 0 ? 0 : group.replicas.rank() * group.shardSize;
    for (Parameter* parameter : group.members) {
        parameter->owned = ownedBy(*parameter, group.replicas.rank());
        parameter->shardOffset =
            stage == 3 ? parameter->offset : std::clamp(parameter->offset - shardBegin, Index{0}, group.shardSize);
    }

    const auto zeros = [&](Index elements, Precision precision) {
        return at::zeros({elements}, at::TensorOptions(device).dtype(scalarTypeOf(precision)));
    };
    const auto shardOf = [&](at::Tensor& full, bool partitioned, Precision precision) {
        if (partitioned)
            return zeros(group.shardSize, precision);
        full = zeros(group.shardSize * parts, precision);
        return full.narrow(0, shardBegin, group.shardSize);
    };
    group.weightShard = shardOf(group.weights, stage >= 3, config.precision);
    group.gradientShard = shardOf(group.gradients, stage >= 2, config.gradientPrecision);
    group.master = config.precision == Precision::Fp32 ? group.weightShard : zeros(group.shardSize, Precision::Fp32);
    group.expAvg = zeros(group.shardSize, Precision::Fp32);
    group.expAvgSq = zeros(group.shardSize, Precision::Fp32);
}

void ModelState::adopt(Parameter& parameter, const Initializer& initial) const {
    const Shape shape = parameter.tensor.sizes().vec();
    at::Tensor values = initial ? initial(parameter.name, shape) : parameter.tensor.detach();
    values = (values.defined() ? values : at::zeros(shape)).to(device, at::kFloat).contiguous().view(-1);
    const FlatGroup* group = parameter.group;
    if (!initial)
        (group ? group->replicas : world).broadcastFromFirst(values);
    const at::ScalarType type = scalarTypeOf(config.precision);
    if (group == nullptr)
        return parameter.tensor.set_data(values.to(type).view(shape));

    const at::Tensor owned = values.narrow(0, parameter.owned.begin, parameter.owned.size());
    parameter.in(group->master).copy_(owned);
    if (group->weights.defined())
        return parameter.tensor.set_data(parameter.inFull(group->weights).copy_(values).view(shape));
    parameter.in(group->weightShard).copy_(owned);
    // The parameter has only its shape, until ParameterGatherer gives it a storage.
    parameter.tensor.set_data(group->weightShard.new_zeros({}).expand(shape));
}

void ModelState::roundMasters() const {
    for (const FlatGroup& group : groups)
        group.weightShard.copy_(group.master);
}

void ModelState::shareWeights() const {
    if (config.zero.stage == 1 || config.zero.stage == 2)
        for (const FlatGroup& group : groups)
            group.gather(group.weights, config.zero.allgatherBucketSize);
}

} // namespace shardscope::training
