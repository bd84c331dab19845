#pragma once

// A rank's weights, gradients and optimizer state, in flat buffers that are cut exactly as DeepSpeed cuts them, so that
// each rank can write its own checkpoint files from its own memory.

#include "engine/shapes/region.h"
#include "engine/training/state/cluster.h"
#include "engine/training/state/model_parts.h"
#include "kernels/optimizer.h"

#include <c10/core/GradMode.h>

#include <deque>

namespace shardscope::training {

struct FlatGroup;

struct Parameter {
    std::string name;
    std::vector<std::string> aliases;
    /// The model's own.
    at::Tensor tensor;
    Index size = 0;
    /// Its place in ModelState::parameters.
    std::size_t index = 0;
    FlatGroup* group = nullptr;
    /// Where it starts in the group. At stage 3, in each rank's shard.
    Index offset = 0;
    /// The elements whose optimizer state this rank keeps, and where those start in its shard.
    Range owned;
    Index shardOffset = 0;

    /// Its owned elements in one of the group's shards.
    at::Tensor in(const at::Tensor& shard) const { return shard.narrow(0, shardOffset, owned.size()); }
    /// Before stage 3: its elements in one of the group's whole buffers.
    at::Tensor inWhole(const at::Tensor& whole) const { return whole.narrow(0, offset, size); }
};

struct GroupSettings {
    double learningRate = 0;
    double weightDecay = 0;
    bool nonFreeze = false;
};

struct FlatGroup {
    /// The ranks that hold the same parameters.
    Communicator replicas;
    /// Index into ModelState::settings.
    std::size_t source = 0;
    bool experts = false;
    std::vector<Parameter*> members;
    /// Without padding.
    Index size = 0;
    /// At stage 0 the shard is the whole group.
    Index shardSize = 0;
    /// The whole group with its padding; undefined at the stages that partition them.
    at::Tensor weights;
    at::Tensor gradients;
    /// Views of the above where those exist. In fp32 the master is the weight shard.
    at::Tensor weightShard;
    at::Tensor gradientShard;
    at::Tensor master;
    at::Tensor expAvg;
    at::Tensor expAvgSq;

    /// From one element of the shard on.
    kernels::State stateAt(Index from) const;
    /// Stages 1 and 2: how many elements of a range of the group each replica owns.
    std::vector<Index> countsIn(Range range) const;
    /// Stages 1 and 2: fills a whole buffer from its shards' owners.
    void gather(const at::Tensor& whole, Index bucketSize) const;
};

/// A parameter's first values, in its shape. An undefined tensor means zeros.
using Initializer = std::function<at::Tensor(const std::string& name, at::IntArrayRef shape)>;

struct ModelState {
    /// Moves the model's tensors to the device, and makes its parameters views of the flat buffers. Without an
    /// initializer, all ranks start from rank 0's values.
    ModelState(const ModelParts& model, const RunConfig& config, const Cluster& cluster, const Initializer& initial);
    ModelState(const ModelState&) = delete;
    ModelState& operator=(const ModelState&) = delete;

    /// Rounds the masters into the weight shards, for code that changes masters without a kernel.
    void roundMasters() const;
    /// Stages 1 and 2: gives every rank the others' new weights.
    void shareWeights() const;
    /// The parameter's elements that one of its group's replicas owns.
    Range ownedBy(const Parameter& parameter, int replica) const;

    const RunConfig config;
    const Communicator world;
    const at::Device device;
    /// Of the config's groups that have members.
    std::vector<GroupSettings> settings;
    /// The trainable ones, in the model's order, and tied ones once.
    std::deque<Parameter> parameters;
    /// Dense groups, then expert groups.
    std::deque<FlatGroup> groups;
    /// Every rank holds these whole; they have no group.
    std::deque<Parameter> frozen;
    std::vector<NamedTensor> buffers;

private:
    void collect(const ModelParts& model);
    void formGroups();
    void allocate(FlatGroup& group) const;
    void adopt(Parameter& parameter, const Initializer& initial) const;
};

} // namespace shardscope::training
