#include "engine/formats/dcp/pieces.h"

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/models/model.h"
#include "engine/support/text.h"

#include <unordered_map>

namespace shardscope::dcp {
namespace {

constexpr std::string_view shardingKey = "DCP_SHARDING_INFO";

/// Ranks and files are counted from 1.
struct PieceFileName {
    int rank = 0;
    int number = 0;
    int count = 0;

    static std::optional<PieceFileName> of(std::string_view name) {
        const auto numbers = matchNumbers(name, "shard-{}-model-{}-of-{}.safetensors");
        if (!numbers || numbers->front() < 1 || numbers->front() > maxRanks)
            return std::nullopt;
        return PieceFileName{(*numbers)[0], (*numbers)[1], (*numbers)[2]};
    }
    std::string text() const {
        return fmt::format("shard-{:05}-model-{:05}-of-{:05}.safetensors", rank, number, count);
    }
};

struct StoredPiece {
    std::string name;
    DType dtype = DType::F32;
    Box box;
    Address address;
};

class PieceReader {
public:
    explicit PieceReader(LayoutBuilder& builder) : m_builder(builder) {}

    void run() {
        listFiles();
        std::vector<std::vector<StoredPiece>> byFile(m_builder.layout.files.size());
        m_builder.task.begin("Reading headers", std::ssize(byFile));
        forEachFile(m_builder.layout, std::ssize(byFile), [&](Index index) {
            const auto file = static_cast<FileId>(index);
            m_builder.parse(file, [&](const ByteSource& source) { byFile[file] = piecesIn(file, source); });
            m_builder.task.advance(1);
        });
        std::map<std::string, std::vector<const StoredPiece*>, decltype(&naturalLess)> byName(naturalLess);
        for (const std::vector<StoredPiece>& pieces : byFile)
            for (const StoredPiece& piece : pieces)
                byName[piece.name].push_back(&piece);
        if (const Model* model = m_builder.layout.model.get(); model && model->spec)
            for (const ParameterSpec& parameter : model->spec->parameters)
                m_configured.emplace(parameter.name, &parameter.shape);
        for (const auto& [name, pieces] : byName)
            addTensor(name, pieces);
        expectAbsentFiles();
        m_builder.layout.flavour = "HuggingFaceStorageWriter";
        if (!m_isConfirmed)
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = "unrecorded_shapes",
                 .message = fmt::format("the files are of {}, and do not record whether more ranks saved: "
                                        "without the last ranks' files, tensors are just shorter or absent",
                                        counted(m_builder.layout.topology.dp, "rank")),
                 .advice = "Give the model's config.json with --model, and the shapes are checked."});
    }

private:
    void listFiles() {
        std::vector<int> counts;
        for (const auto& [name, path] : m_builder.listing.files)
            if (const auto parsed = PieceFileName::of(name))
                counts.push_back(parsed->count);
        m_count = mostCommon(counts);
        m_builder.checkPlausible(m_count);
        for (const auto& [name, path] : m_builder.listing.files) {
            const auto parsed = PieceFileName::of(name);
            if (parsed && parsed->count != m_count) {
                m_builder.addStray(name, fmt::format("the others are of a model in {}", counted(m_count, "file")));
            } else if (parsed) {
                m_builder.expect(name, parsed->rank - 1);
                m_ranksOfNumber[parsed->number].insert(parsed->rank);
                m_builder.layout.topology.dp = std::max(m_builder.layout.topology.dp, parsed->rank);
            }
        }
    }

    std::vector<StoredPiece> piecesIn(FileId file, const ByteSource& source) const {
        SafetensorsFile read = readSafetensors(source);
        const auto saved = std::ranges::find(read.metadata, shardingKey, &Metadata::value_type::first);
        if (saved == read.metadata.end())
            refuse("it does not say where its pieces lie");
        const Json sharding = parseJson(saved->second, "its offsets");
        std::unordered_map<std::string_view, const Json*> offsets;
        for (const auto& [name, description] : sharding.object())
            offsets.emplace(name, &description["saved_offsets"]);
        std::vector<StoredPiece> pieces;
        for (const SafetensorsEntry& entry : read.entries) {
            const Shape offset = offsets.contains(entry.name) ? fromJson<Shape>(*offsets.at(entry.name)) : Shape{-1};
            if (offset.size() != entry.shape.size() || std::ranges::any_of(offset, [](Index at) { return at < 0; }))
                refuse("it does not say where its piece of {} lies", entry.name);
            pieces.push_back(
                {entry.name, entry.dtype, {offset, entry.shape}, {file, static_cast<std::int32_t>(pieces.size())}});
        }
        m_builder.layout.files[file].records = std::move(read.records);
        return pieces;
    }

    /// The pieces reach as far as the tensor does, unless the model's config shows that the last ones are gone.
    Shape shapeOfPieces(const std::string& name, const std::vector<const StoredPiece*>& pieces) {
        const StoredPiece& first = *pieces.front();
        Shape shape = first.box.size;
        for (const StoredPiece* piece : pieces) {
            if (piece->dtype != first.dtype || piece->box.size.size() != shape.size())
                refuse("the pieces of {} differ in their type or their number of axes", name);
            for (std::size_t axis = 0; axis < shape.size() && elementsOf(piece->box.size) > 0; ++axis)
                shape[axis] = std::max(shape[axis], checkedAdd(piece->box.offset[axis], piece->box.size[axis]));
        }
        const auto configured = m_configured.find(name);
        if (configured == m_configured.end() || !isFloating(first.dtype) ||
            !std::ranges::equal(shape, *configured->second, std::less_equal()))
            return shape;
        m_isConfirmed = true;
        return *configured->second;
    }

    void addTensor(const std::string& name, const std::vector<const StoredPiece*>& pieces) {
        Tensor& tensor = m_builder.tensors.obtain(name, shapeOfPieces(name, pieces));
        Replica& replica = tensor.content(role::weight, pieces.front()->dtype).replicas.emplace_back();
        for (const StoredPiece* piece : pieces) {
            if (const Index count = elementsOf(piece->box.size); count > 0 || elementsOf(tensor.shape) == 0)
                replica.push_back({boxSlice(piece->box), Placement::single(count, piece->address)});
            if (pieces.size() > 1)
                m_sharingRanks.insert(m_builder.layout.files[piece->address.file].rank + 1);
        }
    }

    /// A rank writes only the files that it has pieces for, and pipeline stages have different ones. So a file counts
    /// as missing if no rank has it, or if only one lacks it and the ranks share their tensors.
    void expectAbsentFiles() {
        const int ranks = m_builder.layout.topology.dp;
        for (int number = 1; number <= m_count; ++number) {
            const std::set<int>& holders = m_ranksOfNumber[number];
            const bool lacksOne = std::ssize(holders) == ranks - 1 &&
                                  (m_count == 1 || std::ssize(m_sharingRanks) >= std::max(ranks - 1, 2));
            int rank = 1;
            while (holders.contains(rank))
                ++rank;
            if (holders.empty() || lacksOne)
                m_builder.expect(PieceFileName{rank, number, m_count}.text(), rank - 1);
        }
    }

    LayoutBuilder& m_builder;
    int m_count = 0;
    std::map<int, std::set<int>> m_ranksOfNumber;
    /// These ranks hold a piece of a tensor that others hold pieces of too.
    std::set<int> m_sharingRanks;
    std::unordered_map<std::string_view, const Shape*> m_configured;
    bool m_isConfirmed = false;
};

} // namespace

bool recognisesPieces(const Listing& listing) {
    if (!listing.chosen.empty())
        return PieceFileName::of(listing.chosen).has_value();
    // Consolidating writes the index last.
    return !listing.has("model.safetensors.index.json") && std::ranges::any_of(listing.files, [](const auto& file) {
        return PieceFileName::of(file.first).has_value();
    });
}

void readPieces(LayoutBuilder& builder) {
    PieceReader(builder).run();
}

void writePieces(TargetBuilder& builder) {
    builder.requireFullTensors();
    const int ranks = builder.reshape.dp.value_or(builder.source.topology.dp);
    builder.target.layout.topology.dp = ranks;
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : builder.source.tensors)
        if (tensor.kind != TensorKind::Nameless && tensor.bestWeights())
            tensors.push_back(&tensor);
    builder.expectPieces(ranks, {.bytes = 650, .withMoments = false});
    // Wider types come first, so that every piece is aligned.
    std::ranges::stable_sort(tensors, std::greater(), [](const Tensor* t) { return bitsOf(t->bestWeights()->dtype); });
    std::map<Shape, std::vector<SlicePtr>> slicesByShape;
    for (const Tensor* tensor : tensors)
        if (const auto [slices, isNew] = slicesByShape.try_emplace(tensor->shape); isNew)
            for (const Box& box : rowsByRank(tensor->shape, ranks))
                slices->second.push_back(boxSlice(box));
    for (FileId rank = 0; rank < ranks; ++rank) {
        std::vector<SafetensorsEntry> entries;
        Json::Object offsets;
        for (const Tensor* tensor : tensors) {
            const Content& weights = *tensor->bestWeights();
            const std::vector<SlicePtr>& slices = slicesByShape.at(tensor->shape);
            for (std::size_t copy = 0; copy <= tensor->aliases.size() && rank < std::ssize(slices); ++copy) {
                const std::string& name = copy == 0 ? tensor->name : tensor->aliases[copy - 1];
                const Box& box = slices[rank]->blocks.at(0).box;
                const Address address{rank, static_cast<std::int32_t>(entries.size())};
                entries.push_back({name, weights.dtype, box.size});
                offsets.emplace_back(name, Json::Object{{"saved_offsets", toJson(box.offset)}});
                builder.addPart(*tensor, weights.role, weights.dtype, copy,
                                {slices[rank], Placement::single(elementsOf(box.size), address)});
            }
        }
        builder.appendSafetensors(
            builder.addFile(PieceFileName{rank + 1, 1, 1}.text(), rank), entries,
            {{std::string(shardingKey), toText(std::move(offsets))}, {"DCP_VERSION", "1.0"}, {"format", "pt"}});
    }
    if (!builder.source.state.moduleExtras.empty())
        builder.warn("the entries of the model that are no tensors are not kept");
    builder.require("torch.distributed.checkpoint.load with a HuggingFaceStorageReader, at any world size");
}

} // namespace shardscope::dcp
