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
    formGroups(model);
    for (FlatGroup& group : groups)
        allocate(group);
    for (auto* list : {&parameters, &frozen})
        for (Parameter& parameter : *list) {
            adopt(parameter, initial);
            parameter.storage = parameter.tensor.storage();
        }
    for (const NamedTensor& buffer : buffers) {
        const bool floating = buffer.tensor.is_floating_point() && !model.keepsBufferTypes;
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
    for (auto* list : {&parameters, &frozen})
        for (Parameter& parameter : *list) {
            const auto block = std::ranges::find_if(
                model.blocks, [&](const auto& candidate) { return parameter.name.starts_with(candidate.first); });
            if (config.zero.stage == 3 && block != model.blocks.end() && parameter.aliases.empty() &&
                parameter.size > config.zero.paramPersistenceThreshold)
                parameter.block = block - model.blocks.begin();
            parameter.version = parameter.tensor._version();
        }
}

/// The first list has the parameters that none of the config's groups matches.
std::vector<std::vector<Parameter*>> ModelState::membersOfGroups(const ModelParts& model) {
    std::vector<std::vector<Parameter*>> members;
    if (model.groups.empty()) {
        members.resize(config.optimizer.groups.size() + 1);
        for (Parameter& parameter : parameters)
            members[config.optimizer.groupOf(parameter.name)].push_back(&parameter);
        return members;
    }
    std::unordered_map<std::string_view, Parameter*> left;
    for (Parameter& parameter : parameters)
        left.emplace(parameter.name, &parameter);
    for (const std::vector<std::string>& names : model.groups) {
        members.emplace_back();
        for (const std::string& name : names) {
            const auto found = left.extract(name);
            if (!found)
                refuse("{} is in the optimizer twice, or is no trainable parameter", name);
            members.back().push_back(found.mapped());
        }
    }
    if (!left.empty())
        refuse("{} is trainable, and in no group of the optimizer", left.begin()->first);
    return members;
}

void ModelState::formGroups(const ModelParts& model) {
    const OptimizerConfig& optimizer = config.optimizer;
    const std::vector<std::vector<Parameter*>> configured = membersOfGroups(model);
    const bool spread = config.moe.experts > 0;
    if (spread && config.zero.stage != 1 && config.zero.stage != 2)
        refuse("experts need ZeRO stage 1 or 2");
    const Communicator expertReplicas = spread ? world.split(world.rank() % config.moe.epSize) : world;
    std::deque<FlatGroup> expertGroups;
    for (std::size_t at = 0; at < configured.size(); ++at) {
        if (configured[at].empty())
            continue;
        const GroupConfig given = at == 0 || !model.groups.empty() ? GroupConfig() : optimizer.groups[at - 1];
        const std::size_t source = settings.size();
        settings.push_back({given.learningRate.value_or(optimizer.learningRate),
                            given.weightDecay.value_or(optimizer.weightDecay), given.nonFreeze, optimizer.beta1,
                            optimizer.beta2, optimizer.epsilon});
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
    const Index share = eachByItself ? ceilDiv(parameter.size, world.size()) : parameter.group->shardSize;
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
    const FlatGroup* group = parameter.group;
    const at::ScalarType type = scalarTypeOf(config.precision);
    values = (values.defined() ? values : at::zeros(shape)).to(device, group ? at::kFloat : type).contiguous().view(-1);
    if (!initial)
        (group ? group->replicas : world).broadcastFromFirst(values);
    if (group == nullptr && !parameter.block) {
        parameter.owned = {0, parameter.size};
        return parameter.tensor.set_data(values.view(shape));
    }
    if (group == nullptr)
        parameter.owned = ownedBy(parameter, world.rank());
    const at::Tensor owned = values.narrow(0, parameter.owned.begin, parameter.owned.size());
    if (group != nullptr)
        parameter.in(group->master).copy_(owned);
    if (config.zero.stage < 3)
        return parameter.tensor.set_data(parameter.inFull(group->weights).copy_(values).view(shape));
    const Index share = ceilDiv(parameter.size, world.size());
    parameter.shard = group ? group->weightShard.narrow(0, parameter.offset, share) : values.new_zeros({share});
    parameter.shard.narrow(0, 0, owned.numel()).copy_(owned);
    // The parameter has only its shape, until ParameterGatherer gives it a storage.
    parameter.tensor.set_data(parameter.shard.new_zeros({}).expand(shape));
}

void ModelState::keepChanges(Parameter& parameter) const {
    if (!parameter.tensor.storage().is_alias_of(parameter.storage))
        refuse("{} has been given other memory, and would no longer be trained. Move, cast and resize the model before "
               "the engine starts, and change values only in place",
               parameter.name);
    if (std::exchange(parameter.version, parameter.tensor._version()) == parameter.tensor._version())
        return;
    const at::Tensor weights =
        parameter.tensor.detach().view(-1).narrow(0, parameter.owned.begin, parameter.owned.size());
    if (parameter.shard.defined())
        parameter.shard.narrow(0, 0, weights.numel()).copy_(weights);
    if (parameter.group == nullptr || config.precision == Precision::Fp32)
        return;
    const at::Tensor master = parameter.in(parameter.group->master);
    master.copy_(master.where(master.to(weights.scalar_type()).eq(weights), weights.to(at::kFloat)));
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
