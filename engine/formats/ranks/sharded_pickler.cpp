#include "engine/formats/ranks/sharded_pickler.h"

#include "engine/layout/overlap.h"

#include <algorithm>
#include <numeric>

namespace shardscope::ranks {
namespace {

constexpr std::string_view specModule = "torch.distributed.tensor._dtensor_spec";
constexpr std::string_view layoutModule = "torch.distributed._mesh_layout";
constexpr std::string_view shardedModule = "torch.distributed._shard.sharded_tensor.api";

template <class Values>
py::List listOf(const Values& values) {
    return {values.begin(), values.end()};
}

std::string moduleOf(const py::Value& object) {
    const std::string type = object.className();
    return type.substr(0, type.rfind('.'));
}

py::Value namedTuple(std::string_view module, std::string_view name, py::List fields) {
    const py::Value tuple = py::makeCall(py::makeGlobal(module, name), std::move(fields));
    tuple.node()->call->isNew = true;
    return tuple;
}

/// Sets those of the attributes that this release has.
py::Value updated(py::Value object, const py::Items& attributes) {
    for (const auto& [key, value] : attributes)
        if (object.find(key.string()))
            object = object.with(key.string(), value);
    return object;
}

py::Value tensorOfRanks(const std::vector<Index>& ranks, const Shape& shape) {
    const std::vector<std::int32_t> narrow(ranks.begin(), ranks.end());
    return py::makeLiteralTensor(DType::I32, shape,
                                 {reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(std::int32_t)});
}

py::Value hostDevice() {
    return py::makeCall(py::makeGlobal("torch", "device"), {"cpu"});
}

py::Value stridedLayout() {
    return py::makeCall(py::makeGlobal("torch.serialization", "_get_layout"), {"torch.strided"});
}

/// The attributes that are None here are set for each tensor.
py::Value currentSpec(const std::string& device) {
    py::Items mesh{{"_device_type", device},
                   {"_layout", py::makeInstance(layoutModule, "_MeshLayout", py::makeDict({{"axes", {}}}))}};
    for (const char* key : {"_rank_map", "_mesh_dim_names", "_root_mesh", "_flatten_rank_map", "_thread_id",
                            "_flatten_mapping", "_dim_group_names", "_rank", "_coordinate_on_dim", "_hash"})
        mesh.emplace_back(key, py::Value());
    return py::makeInstance(
        specModule, "DTensorSpec",
        py::makeDict({{"mesh", py::makeInstance("torch.distributed.device_mesh", "DeviceMesh", py::makeDict(mesh))},
                      {"placements",
                       py::makeTuple({py::makeInstance("torch.distributed.tensor.placement_types", "Replicate", {})})},
                      {"tensor_meta", namedTuple(specModule, "TensorMeta", {})},
                      {"shard_order", {}},
                      {"use_strided_shard_as_shard_order", false},
                      {"_hash", {}}}));
}

py::Value layoutLike(const py::Value& saved, const Shape& sizes, const Shape& strides) {
    py::List axes;
    for (std::size_t at = 0; at < sizes.size(); ++at) {
        // PyTorch describes an axis with one rank by nothing.
        const auto alone = [&](Index value) { return py::makeTuple(py::List(sizes[at] == 1 ? 0 : 1, value)); };
        axes.push_back(py::makeInstance(layoutModule, "_FlatLayout",
                                        py::makeDict({{"shape", alone(sizes[at])}, {"stride", alone(strides[at])}})));
    }
    return updated(saved, {{"axes", py::makeTuple(std::move(axes))},
                           {"shape", py::makeTuple(listOf(sizes))},
                           {"stride", py::makeTuple(listOf(strides))}});
}

/// Classes with __slots__ take their attributes this way, and so do their ancestors without.
py::Value slotted(std::string_view module, std::string_view name, py::Items attributes) {
    return py::makeInstance(module, name, py::makeTuple({{}, py::makeDict(std::move(attributes))}));
}

py::Value deviceOfRank(Index rank) {
    return py::makeInstance("torch.distributed.remote_device", "_remote_device",
                            py::makeDict({{"_worker_name", {}}, {"_rank", rank}, {"_device", hostDevice()}}));
}

py::Value describeChunk(const Shape& shape, Index ranks, Index rank) {
    const Range rows = chunkOf(shape.front(), ranks, rank);
    Box box = fullBox(shape);
    box.offset.front() = rows.begin;
    box.size.front() = rows.size();
    return slotted("torch.distributed._shard.metadata", "ShardMetadata",
                   {{"shard_offsets", py::makeList(listOf(box.offset))},
                    {"shard_sizes", py::makeList(listOf(box.size))},
                    {"placement", deviceOfRank(rank)}});
}

} // namespace

ShardedPickler::ShardedPickler(const Details& details, const TargetMesh& mesh, int rank, const std::string& device)
    : m_mesh(mesh), m_entire(mesh.seenBy(rank)), m_rank(rank),
      m_isDTensor(details.widest.kind != Sharding::Kind::ShardedTensor),
      m_class(details.sample.isNone() ? py::makeGlobal("torch.distributed.tensor", "DTensor")
                                      : details.sample.node()->call->arguments.elements()[1]),
      m_spec(details.sample.isNone() ? currentSpec(device)
             : m_isDTensor           ? specOf(details.sample)
                                     : py::Value()) {}

py::Value ShardedPickler::wrap(const py::Value& local, const Shape& shape, const TargetMesh::Spread& spread) {
    const py::Value outer =
        py::makeTuple({m_class, py::makeGlobal("torch", nameOf(local.tensor().dtype)), py::makeTuple(listOf(shape)),
                       py::makeTuple(listOf(contiguousStrides(shape))), 0, stridedLayout(), hostDevice(), false});
    return py::makeCall(py::makeGlobal("torch._tensor", "_rebuild_from_type_v2"),
                        {py::makeGlobal("torch._utils", "_rebuild_wrapper_subclass"), m_class, outer,
                         m_isDTensor ? dtensorState(local, shape, spread) : shardedTensorState(local, shape)});
}

std::vector<Index> ShardedPickler::ranksAlong(const std::vector<std::size_t>& dimensions) const {
    const Shape shape = m_mesh.partOf(m_rank, dimensions).shape;
    std::vector<Index> ranks;
    Mesh other = m_entire;
    for (Index index = 0; index < elementsOf(shape); ++index) {
        const Shape place = unflatten(index, shape);
        for (std::size_t at = 0; at < dimensions.size(); ++at)
            other.coordinate[dimensions[at]] = place[at];
        ranks.push_back(other.rank());
    }
    return ranks;
}

py::Value ShardedPickler::meshOn(const std::vector<std::size_t>& dimensions) {
    if (const auto known = m_meshes.find(dimensions); known != m_meshes.end())
        return known->second;
    std::vector<std::size_t> every(m_entire.shape.size());
    std::iota(every.begin(), every.end(), std::size_t{0});
    const Mesh part = m_mesh.partOf(m_rank, dimensions);
    const std::vector<Index> own = ranksAlong(dimensions);
    const std::vector<Index> all = ranksAlong(every);
    Shape strides;
    py::List groups;
    for (std::size_t at = 0; at < dimensions.size(); ++at) {
        strides.push_back(contiguousStrides(m_entire.shape)[dimensions[at]]);
        groups.push_back(py::makeTuple(
            {"ptd:" + part.groups[at], py::makeList(listOf(ranksAlong({dimensions[at]}))), part.groups[at]}));
    }
    const py::Value& saved = m_spec.at("mesh");
    const py::Value names = part.names.empty() ? py::Value() : py::makeTuple(listOf(part.names));
    const py::Value root = dimensions == every ? py::Value() : meshOn(every);
    const py::List coordinate = listOf(part.coordinate);
    const bool hasList = saved["_coordinate_on_dim"].kind() == py::Kind::List;
    return m_meshes[dimensions] =
               updated(saved, {{"mesh", tensorOfRanks(own, part.shape)},
                               {"_flatten_mesh_list", py::makeTuple(listOf(own))},
                               {"_layout", layoutLike(saved["_layout"], part.shape, strides)},
                               {"_rank_map", tensorOfRanks(all, {std::ssize(all)})},
                               {"_flatten_rank_map", py::makeTuple(listOf(all))},
                               {"mesh_dim_names", names},
                               {"_mesh_dim_names", names},
                               {"_parent_mesh", root},
                               {"_root_mesh", root},
                               {"_flatten_mapping", py::makeDict()},
                               {"_dim_group_infos", py::makeList(std::move(groups))},
                               {"_dim_group_names", py::makeList(listOf(part.groups))},
                               {"_rank", m_rank},
                               {"_coordinate_on_dim", hasList ? py::makeList(coordinate) : py::makeTuple(coordinate)},
                               {"_hash", {}}});
}

py::Value ShardedPickler::dtensorState(const py::Value& local, const Shape& shape, const TargetMesh::Spread& spread) {
    const std::string module = moduleOf(m_spec.at("placements").elements().front());
    py::List placements;
    std::map<int, py::List> dimensionsByAxis;
    for (const MeshCut& cut : spread.cuts) {
        py::Items attributes;
        if (cut.axis >= 0) {
            attributes.emplace_back("dim", cut.axis);
            dimensionsByAxis[cut.axis].emplace_back(placements.size());
        }
        if (cut.splitFactor > 1)
            attributes.emplace_back("split_factor", cut.splitFactor);
        const char* type = cut.axis < 0 ? "Replicate" : cut.splitFactor > 1 ? "_StridedShard" : "Shard";
        placements.push_back(py::makeInstance(module, type, py::makeDict(std::move(attributes))));
    }
    py::List order;
    for (const auto& [axis, dimensions] : dimensionsByAxis)
        order.push_back(namedTuple(specModule, "ShardOrderEntry", {axis, py::makeTuple(dimensions)}));
    const bool isStrided = std::ranges::any_of(spread.cuts, [](const MeshCut& cut) { return cut.splitFactor > 1; });
    const bool omitsOrder = isStrided && m_spec.find("use_strided_shard_as_shard_order");
    const py::Value description = namedTuple(moduleOf(m_spec.at("tensor_meta")), "TensorMeta",
                                             {py::makeSize(shape), py::makeTuple(listOf(contiguousStrides(shape))),
                                              py::makeGlobal("torch", nameOf(local.tensor().dtype))});
    const py::Value spec = updated(m_spec, {{"mesh", meshOn(spread.dimensions)},
                                            {"placements", py::makeTuple(std::move(placements))},
                                            {"tensor_meta", description},
                                            {"shard_order", omitsOrder ? py::Value() : py::makeTuple(std::move(order))},
                                            {"use_strided_shard_as_shard_order", isStrided},
                                            {"_hash", {}}});
    return py::makeTuple({{}, py::makeDict({{"_local_tensor", local}, {"_spec", spec}})});
}

py::Value ShardedPickler::shardedTensorState(const py::Value& local, const Shape& shape) {
    constexpr std::string_view module = "torch.distributed._shard.sharded_tensor.metadata";
    if (shape.empty())
        refuse("a ShardedTensor needs an axis to be cut on");
    const Index ranks = elementsOf(m_entire.shape);
    const DType dtype = local.tensor().dtype;
    auto& [description, chunking] = m_descriptions[{shape, dtype}];
    if (description.isNone()) {
        py::List chunks;
        py::List holders;
        for (Index rank = 0; rank < ranks && !chunkOf(shape.front(), ranks, rank).empty(); ++rank) {
            chunks.push_back(describeChunk(shape, ranks, rank));
            holders.push_back(deviceOfRank(rank));
        }
        const py::Value properties =
            py::makeTuple({py::makeGlobal("torch", nameOf(dtype)), stridedLayout(), false,
                           py::makeCall(py::makeGlobal(module, "MEM_FORMAT_ENCODING"), {0}), false});
        description = py::makeInstance(
            module, "ShardedTensorMetadata",
            py::makeDict({{"shards_metadata", py::makeList(std::move(chunks))},
                          {"size", py::makeSize(shape)},
                          {"tensor_properties", py::makeInstance(module, "TensorProperties", properties)}}));
        chunking = py::makeInstance("torch.distributed._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec",
                                    py::makeDict({{"dim", 0}, {"placements", py::makeList(std::move(holders))}}));
    }
    py::List shards;
    if (!chunkOf(shape.front(), ranks, m_rank).empty())
        shards.push_back(slotted("torch.distributed._shard.sharded_tensor.shard", "Shard",
                                 {{"tensor", local}, {"metadata", describeChunk(shape, ranks, m_rank)}}));
    const py::Value group = py::makeInstance(shardedModule, "ShardedTensor.ProcessGroupState",
                                             py::makeDict({{"local_rank", m_rank},
                                                           {"global_rank", m_rank},
                                                           {"local_world_size", ranks},
                                                           {"global_world_size", ranks}}));
    return py::makeTuple({py::makeList(std::move(shards)), description, group, chunking, false});
}

} // namespace shardscope::ranks
