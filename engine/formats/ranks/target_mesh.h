#pragma once

// This decides on which mesh the job that loads the output has its tensors, and how it cuts each of them.

#include "engine/formats/ranks/details.h"

namespace shardscope::ranks {

/// Tells whether the mesh's last dimension is that of tensor parallelism.
bool hasTensorDimension(const Mesh& mesh);

/// Returns a text such as "2 x 4 (ddp, fsdp)".
std::string describeMesh(const Mesh& mesh);

/// Its dimensions are the replicas of HSDP if there are any, the shards of FSDP, and tensor parallelism if there is
/// any.
class TargetMesh {
public:
    TargetMesh(const Details& details, int dp, int tp);

    /// Gives the entire mesh as that rank sees it.
    Mesh seenBy(int rank) const;
    /// This many ranks share one copy of what FSDP cuts.
    Index shares() const { return m_mesh.shape[m_shardDimension]; }

    /// A tensor lies on some of the mesh's dimensions, and has one cut for each of them.
    struct Spread {
        std::vector<std::size_t> dimensions;
        std::vector<MeshCut> cuts;
    };
    /// `saved` is how the source has the tensor. One that is plain there is cut as FSDP cuts by default.
    Spread spreadOf(const std::string& name, const Shape& shape, const Sharding& saved) const;

    /// Gives the part of the mesh that has these dimensions and that rank.
    Mesh partOf(int rank, const std::vector<std::size_t>& dimensions) const;

private:
    const Details& m_details;
    Mesh m_mesh;
    std::size_t m_shardDimension = 0;
    bool m_hasTensorDimension = false;
    bool m_knowsGroups = false;
};

} // namespace shardscope::ranks
