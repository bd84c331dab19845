#pragma once

// This puts one rank's shards of the model and of the optimizer's state into the output's files.

#include "engine/formats/common/target_builder.h"
#include "engine/formats/ranks/sharded_pickler.h"
#include "engine/layout/layout_index.h"

namespace shardscope::ranks {

/// The job that loads the output.
struct TargetJob {
    TargetBuilder& builder;
    const Details& details;
    const TargetMesh mesh;
    const TensorsByName tensors;
    std::string device;
    /// Alone, FSDP1 saves plain tensors. So does every rank of DDP.
    bool savesPlainTensors = false;

    int ranks() const { return builder.target.layout.topology.ranks(); }
    /// Gives how the job shards the tensor, and nothing if every rank has all of it.
    std::optional<Sharding> shardingOf(const Tensor& tensor) const;
};

class ShardWriter {
public:
    ShardWriter(const TargetJob& job, int rank, FileId file)
        : job(job), rank(rank), file(file), m_pickler(job.details, job.mesh, rank, job.device) {}

    const TargetJob& job;
    const int rank;
    const FileId file;

    /// Adds the rank's part of the content to the file, and gives the value that stands for it there.
    py::Value add(const Tensor& tensor, std::string_view role, DType dtype, const std::optional<Sharding>& sharding);

private:
    ShardedPickler m_pickler;
    /// Layers repeat their shapes, and so share their slices.
    std::map<std::vector<Index>, SlicePtr> m_slices;
};

// optimizer_writer.cpp

/// Gives the form that an optimizer over FSDP2's parameters would have for the groups of a source in another format.
OptimizerForm optimizerFormOf(TargetBuilder& builder);

/// Adds the rank's part of the optimizer's state, and gives its state dict.
py::Value addOptimizer(ShardWriter& writer);

} // namespace shardscope::ranks
