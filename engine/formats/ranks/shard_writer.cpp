#include "engine/formats/ranks/shard_writer.h"

namespace shardscope::ranks {

std::optional<Sharding> TargetJob::shardingOf(const Tensor& tensor) const {
    if (savesPlainTensors)
        return std::nullopt;
    const auto saved = details.shardings.find(tensor.name);
    if (saved != details.shardings.end() && !details.sample.isNone())
        return saved->second.isPlain() ? std::nullopt : std::optional(saved->second);
    const bool isParameter = tensor.kind != TensorKind::Buffer && isFloating(tensor.weightType());
    return isParameter ? std::optional(Sharding()) : std::nullopt;
}

py::Value ShardWriter::add(const Tensor& tensor, std::string_view role, DType dtype,
                           const std::optional<Sharding>& sharding) {
    TargetBuilder& builder = job.builder;
    if (!sharding)
        return builder.addFull(file, tensor, role, dtype, rank);
    const TargetMesh::Spread spread = job.mesh.spreadOf(tensor.name, tensor.shape, *sharding);
    // Ranks hold the same shard if they differ only along the dimensions that cut nothing.
    Mesh copies = job.mesh.seenBy(rank);
    std::vector<Index> key = tensor.shape;
    for (std::size_t at = 0; at < spread.cuts.size(); ++at) {
        if (spread.cuts[at].axis >= 0) {
            copies.shape[spread.dimensions[at]] = 1;
            copies.coordinate[spread.dimensions[at]] = 0;
        }
        key.insert(key.end(),
                   {-1, static_cast<Index>(spread.dimensions[at]), spread.cuts[at].axis, spread.cuts[at].splitFactor});
    }
    SlicePtr& slice = m_slices[key];
    if (!slice)
        slice = std::make_shared<const Slice>(
            localSliceOf(tensor.shape, job.mesh.partOf(rank, spread.dimensions), spread.cuts));
    const Index count = elementsOf(slice->shape);
    const TargetBuilder::Slot slot = builder.addSlot(file, dtype, count);
    builder.addPart(tensor, role, dtype, copies.rank(), {slice, Placement::single(count, slot.address)});
    return m_pickler.wrap(slot.view(slice->shape), tensor.shape, spread);
}

} // namespace shardscope::ranks
