#pragma once

// A DTensor lies on a mesh of ranks. Each dimension of the mesh either cuts one axis of the tensor or copies it.

#include "engine/shapes/region.h"

#include <string>
#include <vector>

namespace shardscope::ranks {

struct Mesh {
    Shape shape;
    /// A mesh need not name its dimensions.
    std::vector<std::string> names;
    /// This is the place of the rank that saved it.
    Shape coordinate;
    /// The rank's process group along each dimension has this name.
    std::vector<std::string> groups;

    /// Numbers the rank as `init_device_mesh` does.
    Index rank() const;
};

/// What one dimension of the mesh does, which PyTorch calls a placement.
struct MeshCut {
    /// The axis is -1 if the dimension copies the tensor.
    int axis = -1;
    /// A strided shard cuts each of this many parts of the axis by itself.
    Index splitFactor = 1;
};

/// Gives the elements that `torch.chunk` leaves to one of several ranks. The last ones may get none.
Range chunkOf(Index count, Index ranks, Index rank);

/// Gives what the rank at the mesh's coordinate holds. `cuts` has one entry for each dimension of the mesh.
Slice localSliceOf(const Shape& logical, const Mesh& mesh, const std::vector<MeshCut>& cuts);

} // namespace shardscope::ranks
