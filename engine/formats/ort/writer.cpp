#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/ort/ort.h"

namespace shardscope::ort {
namespace {

py::Value counterOf(const Layout& source, const Tensor& tensor) {
    const Index count = stepOf(scalarStateOf(source, tensor)["step"]).value_or(0) + 1;
    return py::makeLiteralTensor(DType::I64, {1}, std::string(reinterpret_cast<const char*>(&count), sizeof count));
}

void checkName(const std::string& name) {
    if (name == stepKey || name.starts_with("Moment_") || name.starts_with(updateCountPrefix) ||
        name.ends_with(halfSuffix) || name.ends_with("_view_0") || name.ends_with("_view_1"))
        refuse("ONNX Runtime would take the tensor {} for a part of another", name);
}

void addWeights(TargetBuilder& builder, const Tensor& tensor, int rank, py::Items& model) {
    const Content& weights = *tensor.bestWeights();
    const bool isParameter =
        tensor.kind != TensorKind::Buffer && (weights.dtype == DType::F16 || weights.dtype == DType::BF16);
    const py::Value full = builder.addFull(rank, tensor, role::master, isParameter ? DType::F32 : weights.dtype, rank);
    const bool isMixed = tensor.weightType() == DType::F16 && tensor.kind != TensorKind::Buffer;
    const py::Value half = isMixed ? builder.addFull(rank, tensor, role::weight, DType::F16, rank) : py::Value();
    if (tensor.weightType() == DType::BF16)
        builder.warn("ONNX Runtime's files have no bf16 copies, so the weights are written in fp32 alone");
    std::vector<std::string> names = tensor.aliases;
    names.insert(names.begin(), tensor.name);
    for (const std::string& name : names) {
        checkName(name);
        if (isMixed)
            model.emplace_back(name + std::string(halfSuffix), half);
        model.emplace_back(name, full);
    }
}

void addMoments(TargetBuilder& builder, const Tensor& tensor, const std::vector<Share>& shares, bool isLamb,
                std::vector<py::Items>& models) {
    for (const Share& share : shares) {
        // Every piece after the first is view 1.
        const std::string name =
            shares.size() == 1 ? tensor.name : fmt::format("{}_view_{}", tensor.name, share.range.begin == 0 ? 0 : 1);
        for (const auto& [role, prefix] : momentPrefixes) {
            const DType dtype = tensor.find(role)->dtype == DType::F16 ? DType::F16 : DType::F32;
            const TargetBuilder::Slot slot = builder.addSlot(share.rank, dtype, share.range.size());
            builder.addPart(tensor, role, dtype, 0,
                            {fullSlice(tensor.shape), Placement::listed({{share.range, slot.address}})});
            models[share.rank].emplace_back(std::string(prefix) + name,
                                            slot.view(shares.size() == 1 ? tensor.shape : Shape{share.range.size()}));
        }
        if (!isLamb)
            models[share.rank].emplace_back(std::string(updateCountPrefix) + name, counterOf(builder.source, tensor));
    }
}

} // namespace

std::string fileName(const std::string& prefix, int rank, int ranks) {
    return ranks == 1 ? prefix + std::string(extension)
                      : fmt::format("{}.ZeRO.{}.{}{}", prefix, rank, ranks - 1, extension);
}

std::map<std::string, std::vector<Share>> partition(const std::map<std::string, Index>& sizes, int ranks) {
    Index total = 0;
    for (const auto& [name, size] : sizes)
        total = checkedAdd(total, size);
    // An entire block of padding is added even when the total already divides.
    const Index block = Index{32} * ranks;
    const Index each = checkedAdd(total, block - total % block) / ranks;
    std::map<std::string, std::vector<Share>> shares;
    Index start = 0;
    for (const auto& [name, size] : sizes) {
        for (Index rank = start / each; rank == start / each || rank * each < start + size; ++rank)
            shares[name].push_back({static_cast<int>(rank),
                                    intersect(Range{rank * each - start, (rank + 1) * each - start}, Range{0, size})});
        start += size;
    }
    return shares;
}

void write(TargetBuilder& builder) {
    builder.requireFullTensors();
    const Layout& source = builder.source;
    const auto* saved = dynamic_cast<const Details*>(source.details.get());
    Details details = saved ? *saved : Details();
    details.isLamb |= optimizerTypeOf(source).find("lamb") != std::string::npos;
    const int ranks = builder.reshape.dp.value_or(source.topology.dp);
    builder.expectPieces(ranks, {.bytes = 3000, .withMoments = false, .withEmpty = true});
    builder.target.layout.topology = {.dp = ranks, .zeroStage = ranks > 1 ? 1 : 0};
    for (int rank = 0; rank < ranks; ++rank)
        builder.addFile(fileName(details.prefix, rank, ranks), rank);

    std::map<std::string, Index> sizes;
    const Tensor* trained = nullptr;
    for (const Tensor& tensor : source.tensors) {
        if (tensor.kind != TensorKind::Nameless && tensor.bestWeights() && tensor.find(role::expAvg) &&
            tensor.find(role::expAvgSq)) {
            sizes.emplace(tensor.name, elementsOf(tensor.shape));
            trained = &tensor;
        }
    }
    const auto shares = partition(sizes, ranks);
    std::vector<py::Items> models(ranks);
    for (const Tensor& tensor : source.tensors) {
        for (int rank = 0; rank < ranks && tensor.kind != TensorKind::Nameless && tensor.bestWeights(); ++rank)
            addWeights(builder, tensor, rank, models[rank]);
        if (const auto own = shares.find(tensor.name); own != shares.end())
            addMoments(builder, tensor, own->second, details.isLamb, models);
    }
    const py::Value own = source.state.other.with(ownMetadataKey, toText(toJson(ownMetadataOf(source, true))));
    for (int rank = 0; rank < ranks; ++rank) {
        if (details.isLamb && trained)
            models[rank].emplace_back(std::string(stepKey), counterOf(source, *trained));
        builder.appendArchive(rank, own.with("model", py::makeDict(std::move(models[rank]))));
    }
    builder.require(ranks == 1 ? "no ZeRO: the file is aggregated" : fmt::format("ZeRO on {} ranks", ranks));
    if (trained)
        builder.require(fmt::format("optimizer: {}", details.isLamb ? "LAMB" : "Adam"));
    if (!saved && !source.state.groups.empty())
        builder.warn(
            "ONNX Runtime takes hyperparameters, schedule and loss scale from the run, not from the checkpoint");
    if (!source.state.moduleExtras.empty())
        builder.warn("entries of the model that are no tensors are not kept");
}

} // namespace shardscope::ort
