#include "engine/formats/deepspeed/master_sample.h"

#include "engine/layout/layout_index.h"
#include "engine/layout/replicas.h"

#include <array>
#include <cmath>
#include <map>
#include <set>

namespace shardscope::deepspeed {
namespace {

constexpr Index windowValues = 128;
constexpr Index windowsOfEachKind = 4;
/// Under ZeRO-3 every rank holds a part of every tensor, so a few tensors reach all files.
constexpr std::size_t mostTensorsAtStage3 = 16;

/// A piece of a master, and the weights that belong to it.
struct Pairing {
    Values master;
    Values weights;
    const Slice* slice;
    Range range;
    DType precision;
};

/// A key is the file and record of the masters, and the file of the weights.
using Key = std::tuple<FileId, std::int32_t, FileId>;
using Pairings = std::map<Key, std::vector<Pairing>>;

/// Copies may drift between ranks, so a master goes with the weights of its own rank.
std::optional<std::size_t> partnerOf(const Layout& layout, const Content& master, std::size_t replica,
                                     const Content& weights) {
    const bool isCombined = weights.combine == Combine::Computed;
    if (isCombined && master.replicas.size() != weights.replicas.size())
        return std::nullopt;
    if (master.replicas.size() == 1 && weights.replicas.size() == 1)
        return 0;
    for (std::size_t other = 0; other < weights.replicas.size(); ++other)
        if (holderOf(layout, weights.replicas[other]) == holderOf(layout, master.replicas[replica]))
            return other;
    return weights.combine == Combine::Equal ? std::optional<std::size_t>(0) : std::nullopt;
}

/// Lists the parts of the weights that go with one part of their masters, and the range of it that each covers. There
/// is more than one where AutoEP keeps a rank's experts stacked in the masters, and their weights in a file each.
std::vector<std::pair<const Part*, Range>> weightsWithin(const Replica& masters, std::size_t index,
                                                         const Replica& weights) {
    const Slice& slice = *masters[index].slice;
    if (weights.size() <= masters.size() || slice.blocks.size() != 1 || slice.shape.size() != 3)
        return {{&weights[weights.size() == masters.size() ? index : 0], {0, elementsOf(slice.shape)}}};
    std::vector<std::pair<const Part*, Range>> within;
    const Box& share = slice.blocks.front().box;
    const Index matrix = slice.shape[1] * slice.shape[2];
    for (const Part& part : weights)
        for (const Block& block : part.slice->blocks)
            if (const Index first = block.box.offset[0] - share.offset[0]; intersect(share, block.box))
                within.emplace_back(&part, Range{first * matrix, (first + block.box.size[0]) * matrix});
    return within;
}

void pairWithinCheckpoint(const Layout& layout, Pairings& pairings) {
    for (const Tensor& tensor : layout.tensors) {
        const Content* master = tensor.find(role::master);
        const Content* weights = tensor.find(role::weight);
        for (std::size_t replica = 0; master && weights && replica < master->replicas.size(); ++replica) {
            const std::optional<std::size_t> partner = partnerOf(layout, *master, replica, *weights);
            const Replica& parts = master->replicas[replica];
            for (std::size_t index = 0; partner && index < parts.size(); ++index) {
                const Replica& others = weights->replicas[*partner];
                for (const auto& [other, range] : weightsWithin(parts, index, others)) {
                    const std::optional<FileId> file = firstFileOf(*other);
                    parts[index].placement.forEachPiece(range, [&, range = range](const Piece& piece) {
                        if (file && piece.address.file != *file) // one file is of one save
                            pairings[{piece.address.file, piece.address.record, *file}].push_back(
                                {{tensor, *master, replica},
                                 {tensor, *weights, partner},
                                 parts[index].slice.get(),
                                 intersect(piece.range, range),
                                 weights->dtype});
                    });
                }
            }
        }
    }
}

/// PEFT saves an adapter without the adapter's own name.
const Tensor* gatheredTensorOf(const TensorsByName& model, std::string name) {
    constexpr std::string_view adapter = ".default.";
    if (const std::size_t at = name.find(adapter); at != std::string::npos && !model.find(name))
        name.erase(at, adapter.size() - 1);
    return model.find(name);
}

void pairWithGatheredModel(const Layout& layout, const Layout& model, Pairings& pairings) {
    const TensorsByName gathered(model);
    std::vector<Pairing> candidates;
    for (const Tensor& tensor : layout.tensors) {
        const Content* master = tensor.find(role::master);
        const Tensor* other = master ? gatheredTensorOf(gathered, tensor.name) : nullptr;
        const Content* weights = other && other->shape == tensor.shape ? other->find(role::weight) : nullptr;
        if (!weights || elementsOf(tensor.shape) < layout.topology.dp)
            continue;
        // From one 16-bit type to the other, a weight was rounded twice.
        const DType trained = tensor.weightType();
        if (bitsOf(weights->dtype) >= 32 || bitsOf(trained) >= 32 || weights->dtype == trained)
            candidates.push_back({{tensor, *master, 0},
                                  {*other, *weights, 0},
                                  nullptr,
                                  {},
                                  bitsOf(weights->dtype) < 32 ? weights->dtype : trained});
    }
    const std::size_t count = std::min(candidates.size(), mostTensorsAtStage3);
    for (std::size_t index = 0; index < count; ++index) {
        const Pairing& chosen = candidates[index * candidates.size() / count];
        for (const Part& part : chosen.master.content.replicas.front())
            part.placement.forEachPiece([&](const Piece& piece) {
                pairings[{piece.address.file, piece.address.record, 0}].push_back(
                    {chosen.master, chosen.weights, part.slice.get(), piece.range, chosen.precision});
            });
    }
}

/// Returns pairs of a piece and a window's number in it. They are spread both by size and by piece: a large embedding
/// whose rows never moved must not hide the other tensors, nor many norms a matrix.
std::set<std::pair<Index, Index>> windowsIn(const std::vector<Pairing>& pieces) {
    std::vector<Index> ends;
    for (const Pairing& piece : pieces)
        ends.push_back((ends.empty() ? 0 : ends.back()) + piece.range.size());
    std::set<std::pair<Index, Index>> windows;
    for (Index index = 0; index < windowsOfEachKind; ++index) {
        const Index position = ends.back() / windowsOfEachKind * index + ends.back() / (2 * windowsOfEachKind);
        const Index holder = std::ranges::upper_bound(ends, position) - ends.begin();
        windows.emplace(holder, (position - ends[holder] + pieces[holder].range.size()) / windowValues);
        const Index piece = index * (std::ssize(pieces) - 1) / (windowsOfEachKind - 1);
        windows.emplace(piece, pieces[piece].range.size() / 3 / windowValues);
    }
    return windows;
}

using Window = std::array<float, windowValues>;

Window roundedTo(DType precision, const Window& values) {
    if (precision != DType::F16 && precision != DType::BF16)
        return values;
    std::array<std::uint16_t, windowValues> narrow{};
    Window rounded{};
    convertElements(DType::F32, std::as_bytes(std::span(values)).data(), precision,
                    std::as_writable_bytes(std::span(narrow)).data(), windowValues);
    convertElements(precision, std::as_bytes(std::span(narrow)).data(), DType::F32,
                    std::as_writable_bytes(std::span(rounded)).data(), windowValues);
    return rounded;
}

void tally(const Pairing& piece, const Window& masters, const Window& stored, Index count, Agreement& agreement) {
    const Window rounded = roundedTo(piece.precision, masters);
    const Window weights = roundedTo(piece.precision, stored);
    const float relativeStep = piece.precision == DType::BF16 ? 0x1p-7F : piece.precision == DType::F16 ? 0x1p-10F : 0;
    const float smallestStep = piece.precision == DType::F16 ? 0x1p-24F : 0;
    agreement.values += count;
    for (Index i = 0; i < count; ++i) {
        agreement.inexact += std::isfinite(masters[i]) && rounded[i] != masters[i] ? 1 : 0;
        if (rounded[i] == weights[i] || (std::isnan(rounded[i]) && std::isnan(weights[i])))
            continue;
        const float step = std::max(relativeStep * std::abs(masters[i]), smallestStep);
        agreement.far += std::isfinite(step) && std::abs(masters[i] - weights[i]) <= step ? 0 : 1;
        if (agreement.differing++ == 0)
            std::tie(agreement.master, agreement.weight) = std::pair(masters[i], stored[i]);
        if (agreement.tensors.empty() || agreement.tensors.back() != piece.master.tensor.name)
            agreement.tensors.push_back(piece.master.tensor.name);
    }
}

void sample(const std::vector<Pairing>& pieces, TensorReader& masterReader, TensorReader& weightReader,
            Agreement& agreement) {
    for (const auto& [index, number] : windowsIn(pieces)) {
        const Pairing& piece = pieces[index];
        const Index begin = piece.range.begin + number * windowValues;
        const Range range = intersect(piece.range, Range{begin, begin + windowValues});
        if (!isFloating(piece.weights.content.dtype) || bitsOf(piece.precision) < 16)
            continue;
        Window masters{};
        Window weights{};
        try {
            masterReader.read(piece.master, *piece.slice, range, DType::F32,
                              std::as_writable_bytes(std::span(masters)).data());
            weightReader.read(piece.weights, *piece.slice, range, DType::F32,
                              std::as_writable_bytes(std::span(weights)).data());
        } catch (const Error&) {
            continue; // damage is reported by those who need the values
        }
        tally(piece, masters, weights, range.size(), agreement);
    }
}

} // namespace

std::vector<Agreement> sampleMasters(const Layout& checkpoint, const Layout& model, Task& task) {
    Pairings pairings;
    &model == &checkpoint ? pairWithinCheckpoint(checkpoint, pairings)
                          : pairWithGatheredModel(checkpoint, model, pairings);
    std::map<std::pair<FileId, FileId>, std::vector<const std::vector<Pairing>*>> byFiles;
    for (const auto& [key, pieces] : pairings)
        byFiles[{std::get<0>(key), std::get<2>(key)}].push_back(&pieces);
    std::vector<Agreement> agreements;
    for (const auto& [files, groups] : byFiles)
        agreements.push_back({files.first, files.second});

    SourceFiles ownFiles(checkpoint);
    SourceFiles modelFiles(model);
    forEachFile(checkpoint, std::ssize(agreements), [&](Index index) {
        task.checkCancelled();
        Agreement& agreement = agreements[index];
        TensorReader masterReader(ownFiles);
        TensorReader weightReader(&model == &checkpoint ? ownFiles : modelFiles);
        for (const std::vector<Pairing>* pieces : byFiles.at({agreement.masterFile, agreement.weightFile}))
            sample(*pieces, masterReader, weightReader, agreement);
    });
    return agreements;
}

} // namespace shardscope::deepspeed
