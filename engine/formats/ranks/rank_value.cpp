#include "engine/formats/ranks/rank_value.h"

#include "engine/support/topology.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

/// A subclass of torch.Tensor is pickled as a call with a function, the class, the function's arguments and a state.
const py::List* subclassArgumentsOf(const py::Value& value) {
    if (value.kind() != py::Kind::Object || !value.className().starts_with("torch._tensor._rebuild_from_type"))
        return nullptr;
    const py::List& arguments = value.node()->call->arguments.elements();
    return arguments.size() == 4 ? &arguments : nullptr;
}

/// The modules of these classes have moved between releases, and their names have not.
bool isSubclass(const py::Value& value, std::string_view name) {
    const py::List* arguments = subclassArgumentsOf(value);
    const std::string type = arguments ? (*arguments)[1].className() : "";
    return type.starts_with("torch.distributed.") && type.ends_with(name);
}

/// A class with __slots__ has a pair of dicts for its state.
const py::Value& attributeOf(const py::Value& subclass, std::string_view name) {
    const py::Value& state = pickledStateOf(subclass);
    if (state.isSequence())
        for (const py::Value& attributes : state.elements())
            if (const py::Value* found = attributes.find(name))
                return *found;
    return state.at(name);
}

const py::List& argumentsOf(const py::Value& object, std::size_t fewest) {
    if (object.kind() != py::Kind::Object || object.node()->call->arguments.elements().size() < fewest)
        refuse("a description of its shards has an unknown form");
    return object.node()->call->arguments.elements();
}

/// A dimension that was flattened from several has all their sizes.
Index sizeOfDimension(const py::Value& size) {
    if (!size.isSequence())
        return size.integer();
    Index product = 1;
    for (const py::Value& factor : size.elements())
        product = checkedMultiply(product, sizeOfDimension(factor));
    return product;
}

/// Until PyTorch 2.9 a mesh holds a tensor of its ranks, and since then a layout.
Shape shapeOfMesh(const py::Value& mesh) {
    if (mesh["mesh"].isTensor())
        return mesh["mesh"].tensor().shape;
    const py::Value& layout = mesh.at("_layout");
    Shape shape;
    if (const py::Value* axes = layout.find("axes")) {
        for (const py::Value& axis : axes->elements())
            shape.push_back(sizeOfDimension(axis.at("shape")));
    } else {
        const py::Value& sizes = layout.at("shape");
        for (const py::Value& size : sizes.isSequence() ? sizes.elements() : py::List{sizes})
            shape.push_back(sizeOfDimension(size));
    }
    return shape;
}

void checkMesh(const Mesh& mesh) {
    bool fits =
        !mesh.shape.empty() && mesh.coordinate.size() == mesh.shape.size() && elementsOf(mesh.shape) <= maxRanks;
    for (std::size_t dimension = 0; fits && dimension < mesh.shape.size(); ++dimension)
        fits = mesh.coordinate[dimension] >= 0 && mesh.coordinate[dimension] < mesh.shape[dimension];
    if (!fits)
        refuse("its rank has the place {} in a mesh of {}", formatShape(mesh.coordinate), formatShape(mesh.shape));
}

/// A rank outside the mesh has no coordinate, and holds nothing.
Mesh meshOf(const py::Value& saved) {
    Mesh mesh{shapeOfMesh(saved)};
    for (const std::string_view key : {"mesh_dim_names", "_mesh_dim_names"})
        if (saved[key].isSequence() && saved[key].elements().size() == mesh.shape.size() && mesh.names.empty())
            for (const py::Value& name : saved[key].elements())
                mesh.names.push_back(name.string());
    for (const std::string_view key : {"_dim_group_names", "_dim_group_infos"})
        for (const py::Value& group : saved[key].isSequence() ? saved[key].elements() : py::List())
            if (const py::Value& name = group.isSequence() && group.truth() ? group.elements().back() : group;
                name.isString())
                mesh.groups.push_back(name.string());
    if (!saved.at("_coordinate_on_dim").isNone()) {
        mesh.coordinate = saved["_coordinate_on_dim"].shape();
        checkMesh(mesh);
    }
    return mesh;
}

MeshCut cutOf(const py::Value& placement, const Shape& shape) {
    const std::string type = placement.className();
    if (type.ends_with(".Replicate"))
        return {};
    if (!type.ends_with(".Shard") && !type.ends_with("._StridedShard"))
        refuse("it has the placement {}, and only shards and replicas can be joined", type);
    const Index axis = placement.at("dim").integer();
    if (axis < -std::ssize(shape) || axis >= std::ssize(shape))
        refuse("it is cut on axis {} of {}", axis, formatShape(shape));
    return {static_cast<int>(axis < 0 ? axis + std::ssize(shape) : axis),
            type.ends_with(".Shard") ? 1 : placement.at("split_factor").integer()};
}

/// Newer releases can list the order of an axis's cuts, which older ones spell with split factors.
void applyShardOrder(const py::Value& order, Sharding& sharding) {
    for (const py::Value& entry : order.isSequence() ? order.elements() : py::List()) {
        const Shape dimensions = argumentsOf(entry, 2)[1].shape();
        for (std::size_t at = 0; at < dimensions.size(); ++at) {
            if (dimensions[at] < 0 || dimensions[at] >= std::ssize(sharding.cuts))
                refuse("its shard order names dimension {} of the mesh", dimensions[at]);
            Index& factor = sharding.cuts[dimensions[at]].splitFactor;
            for (std::size_t before = 0; before < at; ++before)
                if (dimensions[before] > dimensions[at])
                    factor = checkedMultiply(factor, sharding.mesh.shape[dimensions[before]]);
        }
    }
}

void addShard(RankValue& value, Slice slice, const py::Value& stored) {
    // A collective's result stays wrapped until it is first used.
    const py::Value& local = isSubclass(stored, ".AsyncCollectiveTensor") ? attributeOf(stored, "elem") : stored;
    const py::TensorView& view = local.tensor();
    if (elementsOf(slice.shape) == 0 && elementsOf(view.shape) == 0)
        return;
    if (view.shape != slice.shape || view.dtype != value.dtype)
        refuse("its shard is {} {}, and its description gives {} {}", nameOf(view.dtype), formatShape(view.shape),
               nameOf(value.dtype), formatShape(slice.shape));
    value.shards.push_back({std::move(slice), view});
}

void readDTensor(const py::Value& saved, RankValue& value) {
    const py::Value& spec = specOf(saved);
    Sharding& sharding = value.sharding = {Sharding::Kind::DTensor, meshOf(spec.at("mesh"))};
    for (const py::Value& placement : spec.at("placements").elements())
        sharding.cuts.push_back(cutOf(placement, value.shape));
    if (sharding.cuts.size() != sharding.mesh.shape.size())
        refuse("it has {} placements on a mesh of {}", sharding.cuts.size(), formatShape(sharding.mesh.shape));
    if (sharding.mesh.coordinate.empty())
        return;
    applyShardOrder(spec["shard_order"], sharding);
    addShard(value, localSliceOf(value.shape, sharding.mesh, sharding.cuts), attributeOf(saved, "_local_tensor"));
}

/// The state has the local shards, the description of all shards, and the process group.
const py::List& stateOfShardedTensor(const py::Value& saved) {
    const py::List& state = pickledStateOf(saved).elements();
    if (state.size() < 3)
        refuse("its ShardedTensor has an unknown form");
    return state;
}

Slice sliceOfShard(const py::Value& description, const Shape& shape) {
    const Box box{description.at("shard_offsets").shape(), description.at("shard_sizes").shape()};
    bool fits = box.offset.size() == shape.size() && box.size.size() == shape.size();
    for (std::size_t axis = 0; fits && axis < shape.size(); ++axis)
        fits = box.offset[axis] >= 0 && box.size[axis] >= 0 &&
               (box.size[axis] == 0 || checkedAdd(box.offset[axis], box.size[axis]) <= shape[axis]);
    if (!fits)
        refuse("its shard {} at {} is outside its shape {}", formatShape(box.size), formatShape(box.offset),
               formatShape(shape));
    return *boxSlice(box);
}

void readShardedTensor(const py::Value& saved, RankValue& value) {
    const py::List& state = stateOfShardedTensor(saved);
    const py::Value& group = state[2];
    value.sharding = {
        Sharding::Kind::ShardedTensor,
        {.shape = {group.at("local_world_size").integer()}, .coordinate = {group.at("local_rank").integer()}},
        {{value.shape.empty() ? -1 : 0}}};
    checkMesh(value.sharding.mesh);
    for (const py::Value& shard : state[0].elements())
        addShard(value, sliceOfShard(shard.at("metadata"), value.shape), shard.at("tensor"));
}

} // namespace

bool isSharded(const py::Value& value) {
    return isSubclass(value, ".DTensor") || isSubclass(value, ".ShardedTensor");
}

bool holdsSharded(const py::Value& value) {
    if (value.isMapping())
        return std::ranges::any_of(value.items(), [](const auto& item) { return holdsSharded(item.second); });
    return value.isSequence() ? std::ranges::any_of(value.elements(), holdsSharded) : isSharded(value);
}

const py::Value& pickledStateOf(const py::Value& sharded) {
    return argumentsOf(sharded, 4)[3];
}

const py::Value& specOf(const py::Value& dtensor) {
    return attributeOf(dtensor, "_spec");
}

RankValue rankValueOf(const py::Value& saved) {
    if (!isSharded(saved)) {
        RankValue value{saved.tensor().shape, saved.tensor().dtype};
        addShard(value, *fullSlice(value.shape), saved);
        return value;
    }
    // These are the class, the type and the shape of the entire tensor.
    const py::List& outer = argumentsOf(saved, 4)[2].elements();
    const std::string type = outer.size() < 3 ? "" : outer[1].className();
    const std::optional<DType> dtype = dtypeNamed(type.substr(type.find('.') + 1));
    if (!dtype)
        refuse("it has the unknown type '{}'", type);
    RankValue value{outer[2].shape(), *dtype};
    bytesOf(DType::C128, elementsOf(value.shape));
    isSubclass(saved, ".DTensor") ? readDTensor(saved, value) : readShardedTensor(saved, value);
    return value;
}

std::vector<Slice> slicesOfOtherRank(const py::Value& saved, int rank, int ranks) {
    RankValue value = rankValueOf(saved);
    Mesh& mesh = value.sharding.mesh;
    std::vector<Slice> slices;
    if (value.sharding.kind == Sharding::Kind::ShardedTensor) {
        for (const py::Value& shard : stateOfShardedTensor(saved)[1].at("shards_metadata").elements())
            if (const py::Value& holder = shard["placement"]["_rank"]; holder.isNumber() && holder.integer() == rank)
                slices.push_back(sliceOfShard(shard, value.shape));
    } else if (!mesh.coordinate.empty() && elementsOf(mesh.shape) == ranks) {
        mesh.coordinate = unflatten(rank, mesh.shape);
        slices.push_back(localSliceOf(value.shape, mesh, value.sharding.cuts));
    }
    return slices;
}

} // namespace shardscope::ranks
