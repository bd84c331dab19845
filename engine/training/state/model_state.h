#pragma once

// A rank's weights, gradients and optimizer state lie in flat buffers that are cut exactly as DeepSpeed cuts them, so
// that each rank can write its own checkpoint files from its own memory.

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
    /// This is the model's own tensor.
    at::Tensor tensor;
    Index size = 0;
    /// This indexes ModelState::parameters.
    std::size_t index = 0;
    FlatGroup* group = nullptr;
    /// The parameter starts here in the group or, at stage 3, in each rank's shard.
    Index offset = 0;
    /// This rank keeps the optimizer state of these elements, which start at `shardOffset` in its shard.
    Range owned;
    Index shardOffset = 0;
    /// At stage 3, this is the block that it is gathered with. Small and tied parameters have none.
    std::optional<std::size_t> block;
    /// This is the rank's share with its padding, for a parameter that stage 3 partitions.
    at::Tensor shard;
    /// The tensor's version counter has this value unless the model has changed it in place.
    Index version = 0;
    /// The engine has made the tensor a view of this.
    c10::Storage storage;

    /// Returns the owned elements in one of the group's shards.
    at::Tensor in(const at::Tensor& shard) const { return shard.narrow(0, shardOffset, owned.size()); }
    /// Returns all its elements in one of the group's full buffers, which exist only before stage 3.
    at::Tensor inFull(const at::Tensor& full) const { return full.narrow(0, offset, size); }
};

struct GroupSettings {
    double learningRate = 0;
    double weightDecay = 0;
    bool nonFreeze = false;
    double beta1 = 0;
    double beta2 = 0;
    double epsilon = 0;
};

struct FlatGroup {
    /// These ranks hold the same parameters.
    Communicator replicas;
    /// This indexes ModelState::settings.
    std::size_t source = 0;
    bool experts = false;
    std::vector<Parameter*> members;
    /// The size excludes padding.
    Index size = 0;
    /// At stage 0 the shard is the entire group.
    Index shardSize = 0;
    /// These hold the entire group with its padding, and are undefined at the stages that partition them.
    at::Tensor weights;
    at::Tensor gradients;
    /// The shards are views of the above where those exist. In fp32 the master is the weight shard.
    at::Tensor weightShard;
    at::Tensor gradientShard;
    at::Tensor master;
    at::Tensor expAvg;
    at::Tensor expAvgSq;

    /// Points into the shard, from one of its elements on.
    kernels::State stateAt(Index from) const;
    /// Counts the elements of a range of the group that each replica owns, at stages 1 and 2.
    std::vector<Index> countsIn(Range range) const;
    /// Fills a full buffer from its shards' owners, at stages 1 and 2.
    void gather(const at::Tensor& full, Index bucketSize) const;
};

/// Gives a parameter's first values, in its shape. An undefined tensor means zeros.
using Initializer = std::function<at::Tensor(const std::string& name, at::IntArrayRef shape)>;

struct ModelState {
    /// Moves the model's tensors to the device, and makes its parameters views of the flat buffers. Without an
    /// initializer, all ranks start from rank 0's values.
    ModelState(const ModelParts& model, const RunConfig& config, const Cluster& cluster, const Initializer& initial);
    ModelState(const ModelState&) = delete;
    ModelState& operator=(const ModelState&) = delete;

    /// Rounds the masters into the weight shards, for code that changes masters without a kernel.
    void roundMasters() const;
    /// Gives every rank the others' new weights, at stages 1 and 2.
    void shareWeights() const;
    /// Carries what the model has changed in place over to the master, which would otherwise undo it. The parameter
    /// must be full.
    void keepChanges(Parameter& parameter) const;
    /// Returns the parameter's elements that one of its group's replicas owns.
    Range ownedBy(const Parameter& parameter, int replica) const;

    const RunConfig config;
    const Communicator world;
    const at::Device device;
    /// Only the config's groups that have members are listed.
    std::vector<GroupSettings> settings;
    /// These are the trainable parameters, in the model's order. A tied one appears once.
    std::deque<Parameter> parameters;
    /// Dense groups come before expert groups.
    std::deque<FlatGroup> groups;
    /// These have no group. Every rank holds them in full, except those of a block at stage 3.
    std::deque<Parameter> frozen;
    std::vector<NamedTensor> buffers;

private:
    void collect(const ModelParts& model);
    std::vector<std::vector<Parameter*>> membersOfGroups(const ModelParts& model);
    void formGroups(const ModelParts& model);
    void allocate(FlatGroup& group) const;
    void adopt(Parameter& parameter, const Initializer& initial) const;
};

} // namespace shardscope::training
