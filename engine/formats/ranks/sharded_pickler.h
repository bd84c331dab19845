#pragma once

// This makes the objects that one rank of the loading job would pickle. Their attributes change between releases of
// PyTorch, so they follow the source's own.

#include "engine/formats/ranks/target_mesh.h"

#include <map>

namespace shardscope::ranks {

class ShardedPickler {
public:
    /// Without a sample, the objects are DTensors as PyTorch 2.13 has them on that device.
    ShardedPickler(const Details& details, const TargetMesh& mesh, int rank, const std::string& device);

    /// Wraps the rank's shard of a tensor, which may be empty.
    py::Value wrap(const py::Value& local, const Shape& shape, const TargetMesh::Spread& spread);

private:
    py::Value dtensorState(const py::Value& local, const Shape& shape, const TargetMesh::Spread& spread);
    py::Value shardedTensorState(const py::Value& local, const Shape& shape);
    py::Value meshOn(const std::vector<std::size_t>& dimensions);
    std::vector<Index> ranksAlong(const std::vector<std::size_t>& dimensions) const;

    const TargetMesh& m_mesh;
    Mesh m_entire;
    int m_rank;
    bool m_isDTensor;
    py::Value m_class;
    py::Value m_spec;
    /// Tensors share these, which keeps the pickle small.
    std::map<std::vector<std::size_t>, py::Value> m_meshes;
    std::map<std::pair<Shape, DType>, std::pair<py::Value, py::Value>> m_descriptions;
};

} // namespace shardscope::ranks
