#pragma once

// This reads what one rank's pickle says about a tensor: a DTensor, a ShardedTensor, or a plain tensor.

#include "engine/containers/python_value.h"
#include "engine/formats/ranks/mesh.h"

namespace shardscope::ranks {

/// How a tensor is spread over the ranks.
struct Sharding {
    enum class Kind : std::uint8_t { Plain, DTensor, ShardedTensor } kind = Kind::Plain;
    /// A ShardedTensor's mesh is its process group.
    Mesh mesh;
    std::vector<MeshCut> cuts;

    bool isPlain() const { return kind == Kind::Plain; }
};

struct LocalShard {
    Slice slice;
    py::TensorView view;
};

struct RankValue {
    /// This is the shape of the entire tensor.
    Shape shape;
    DType dtype = DType::F32;
    Sharding sharding;
    /// Empty shards are left out.
    std::vector<LocalShard> shards;
};

/// Tells whether the value is a DTensor or a ShardedTensor.
bool isSharded(const py::Value& value);
/// Also looks into dicts and lists.
bool holdsSharded(const py::Value& value);

/// Takes a plain tensor or a sharded one, and refuses one that contradicts itself.
RankValue rankValueOf(const py::Value& value);

/// Gives what another of the ranks holds of this value, where its pickle tells that.
std::vector<Slice> slicesOfOtherRank(const py::Value& value, int rank, int ranks);

/// Gives the state that a sharded value was pickled with.
const py::Value& pickledStateOf(const py::Value& sharded);
/// Gives the DTensorSpec of a DTensor.
const py::Value& specOf(const py::Value& dtensor);

} // namespace shardscope::ranks
