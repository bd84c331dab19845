#include "engine/service/serve/shard_map_index.h"

#include "engine/layout/overlap.h"
#include "engine/support/text.h"

#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

namespace shardscope {
namespace {

constexpr std::size_t rememberedIndexes = 2;
constexpr Index maxRectanglesPerPiece = 4096;

/// Strips the digits, which leaves what the files of all ranks have in common.
std::string familyOf(std::string name) {
    std::erase_if(name, [](char letter) { return letter >= '0' && letter <= '9'; });
    return name;
}

/// Measures from the piece's first byte to its last. A strided view spans more than it holds.
Index extentOf(const LocatedPiece& located) {
    const Shape& strides = located.part->placement.strides();
    Index elements = strides.empty() ? located.piece.range.size() : 1;
    for (std::size_t axis = 0; axis < strides.size(); ++axis)
        elements += (located.part->slice->shape[axis] - 1) * strides[axis];
    return bytesOf(located.content->dtype, elements);
}

/// Counts the bytes at the end of a piece that lie past the last row of the tensor, as in a padded vocabulary.
Index trailingPaddingOf(const LocatedPiece& located) {
    const Slice& slice = *located.part->slice;
    if (slice.shape.empty() || !located.part->placement.strides().empty())
        return 0;
    Index rows = 0;
    for (const Block& block : slice.blocks)
        rows = std::max(rows, block.local[0] + block.box.size[0]);
    if (rows == slice.shape[0])
        return 0;
    const Index all = elementsOf(slice.shape);
    return bytesOf(located.content->dtype, intersect(located.piece.range, {all / slice.shape[0] * rows, all}).size());
}

ByteUse useOf(Record::Slack slack) {
    return slack == Record::Slack::Header    ? ByteUse::Header
           : slack == Record::Slack::Padding ? ByteUse::Padding
                                             : ByteUse::Unused;
}

void appendRectangles(const Box& box, const Shape& shape, std::vector<Index>& rectangles) {
    if (shape.size() < 2) {
        rectangles.insert(rectangles.end(), {0, shape.empty() ? 0 : box.offset[0], 1, elementsOf(box.size)});
        return;
    }
    // Rows are adjacent up to the last leading axis that the box does not fill.
    std::size_t cut = shape.size() - 2;
    while (cut > 0 && box.size[cut] == shape[cut])
        --cut;
    const Shape strides = contiguousStrides({shape.begin(), shape.end() - 1});
    const Shape outer(box.size.begin(), box.size.begin() + static_cast<std::ptrdiff_t>(cut));
    const Index firstRow = dot({box.offset.begin(), box.offset.end() - 1}, strides);
    for (Index run = 0; run < elementsOf(outer) && std::ssize(rectangles) < 4 * maxRectanglesPerPiece; ++run)
        rectangles.insert(rectangles.end(), {firstRow + dot(unflatten(run, outer), strides), box.offset.back(),
                                             box.size[cut] * strides[cut], box.size.back()});
}

void describeElements(const LocatedPiece& located, PieceInfo& info) {
    const Shape& shape = located.tensor->shape;
    const Shape strides = contiguousStrides(shape);
    for (const Block& block : blocksIn(*located.part->slice, located.piece.range)) {
        const Index first = dot(block.box.offset, strides);
        const Index last = first + dot(block.box.size, strides) - std::reduce(strides.begin(), strides.end());
        info.elementBegin = info.elements == 0 ? first : std::min(info.elementBegin, first);
        info.elementEnd = std::max(info.elementEnd, last + 1);
        info.elements += elementsOf(block.box.size);
        appendRectangles(block.box, shape, info.rectangles);
    }
}

/// Collects segments into a strip, keeping the widest of those that share a column.
class StripBuilder {
public:
    StripBuilder(MapStrip& strip, Index columnBytes) : m_strip(strip), m_columnBytes(columnBytes) {}

    void add(Range bytes, int tensor, int kind) {
        if (m_strip.edges.empty())
            m_strip.edges.push_back(bytes.begin);
        const bool narrow = bytes.size() < m_columnBytes;
        const bool joins = narrow && m_gathered > 0 && m_gathered < m_columnBytes;
        if (!joins) {
            m_strip.edges.emplace_back();
            m_strip.tensors.emplace_back();
            m_strip.kinds.emplace_back();
            m_gathered = 0;
            m_widest = {};
        }
        m_strip.edges.back() = bytes.end;
        m_gathered += bytes.size();
        // Equals take turns in a scattered order. Always the first would hit every eighth tensor, say, and show one
        // colour.
        const std::pair claim(bytes.size(), static_cast<unsigned>(tensor) * 2654435761U);
        if (claim > m_widest) {
            m_widest = claim;
            m_strip.tensors.back() = tensor;
            m_strip.kinds.back() = kind;
        }
    }

private:
    MapStrip& m_strip;
    Index m_columnBytes;
    Index m_gathered = 0;
    std::pair<Index, unsigned> m_widest;
};

} // namespace

void forEachPieceOf(const Tensor& tensor, const Content& content,
                    const std::function<void(const LocatedPiece&)>& visit) {
    for (std::size_t replica = 0; replica < content.replicas.size(); ++replica)
        for (const Part& part : content.replicas[replica])
            part.placement.forEachPiece([&](const Piece& piece) { visit({&tensor, &content, replica, &part, piece}); });
}

void worsen(std::string& status, const File& file) {
    if (file.status != FileStatus::Ok && (status == "ok" || file.status < enumFromName<FileStatus>(status)))
        status = nameOf(file.status);
}

std::shared_ptr<const ShardMapIndex> ShardMapIndex::of(const std::shared_ptr<const Layout>& layout) {
    static std::mutex mutex;
    static std::list<std::shared_ptr<const ShardMapIndex>> recent;
    const std::scoped_lock lock(mutex);
    const auto found = std::ranges::find(recent, layout, &ShardMapIndex::m_layout);
    if (found != recent.end())
        recent.splice(recent.begin(), recent, found);
    else
        recent.push_front(std::make_shared<ShardMapIndex>(layout));
    recent.resize(std::min(recent.size(), rememberedIndexes));
    return recent.front();
}

ShardMapIndex::ShardMapIndex(std::shared_ptr<const Layout> layout, const ShardMapIndex* numbering)
    : m_layout(std::move(layout)), m_pieces(*m_layout), m_byName(*m_layout) {
    numberTensors(numbering);
    arrangeFiles(numbering != nullptr);
}

void ShardMapIndex::numberTensors(const ShardMapIndex* numbering) {
    std::unordered_map<std::string_view, std::string_view> formerNames;
    for (const MappedTensors& mapped : m_layout->mapping)
        for (const std::string& name : mapped.targets)
            formerNames.emplace(name, mapped.sources.front());
    // Experts that were stacked or taken apart go with the tensor before them.
    const auto numberThere = [&](const std::string& name) {
        const Tensor* same = numbering->m_byName.find(formerNames.contains(name) ? formerNames.at(name) : name);
        return same ? numbering->numberOf(*same) : m_numbers.empty() ? 0 : m_numbers.back();
    };
    for (const Tensor& tensor : m_layout->tensors) {
        m_sorted.push_back(&tensor);
        m_numbers.push_back(numbering ? numberThere(tensor.name) : 0);
        for (const Content& content : tensor.contents) {
            if (kindOf(content) == std::ssize(m_kinds)) {
                m_kindKeys.emplace_back(content.role, content.dtype);
                m_kinds.push_back({content.role, std::string(nameOf(content.dtype))});
            }
        }
    }
    if (numbering)
        return;
    std::ranges::stable_sort(m_sorted, naturalLess, &Tensor::name);
    for (int number = 0; number < std::ssize(m_sorted); ++number)
        m_numbers[m_sorted[number] - m_layout->tensors.data()] = number;
}

int ShardMapIndex::kindOf(const Content& content) const {
    const std::pair<std::string_view, DType> key(content.role, content.dtype);
    return static_cast<int>(std::ranges::find(m_kindKeys, key) - m_kindKeys.begin());
}

void ShardMapIndex::arrangeFiles(bool alwaysByRank) {
    const std::vector<File>& files = m_layout->files;
    struct Family {
        std::set<int> ranks;
        Index usualSize = 0;
    };
    std::map<std::string, Family> families;
    std::vector<const Family*> familyOfFile;
    std::map<int, std::size_t> filesOfRank;
    std::size_t mostFiles = 0;
    m_rankCount = m_layout->topology.ranks();
    for (const File& file : files) {
        Family& family = families[familyOf(file.name)];
        family.ranks.insert(file.rank);
        if (file.status == FileStatus::Ok)
            family.usualSize = file.stamp.size;
        familyOfFile.push_back(&family);
        mostFiles = std::max(mostFiles, ++filesOfRank[file.rank]);
        m_rankCount = std::max(m_rankCount, file.rank + 1);
    }
    const bool byFile = !alwaysByRank && !files.empty() && mostFiles * 10 >= files.size() * 9;

    // Files that every rank has come first, so that they line up.
    std::vector<FileId> order(files.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](FileId a, FileId b) {
        const std::size_t ranksOfA = familyOfFile[a]->ranks.size();
        const std::size_t ranksOfB = familyOfFile[b]->ranks.size();
        return ranksOfA != ranksOfB ? ranksOfA > ranksOfB : naturalLess(files[a].name, files[b].name);
    });
    for (int rank = 0; !byFile && rank < m_rankCount; ++rank)
        m_rows.push_back({.rank = rank});
    m_filesOfRow.resize(byFile ? files.size() : m_rows.size());
    m_places.resize(files.size());
    for (const FileId id : order) {
        const File& file = files[id];
        if (byFile)
            m_rows.push_back({.rank = file.rank, .file = file.name});
        const int number = byFile ? static_cast<int>(m_rows.size()) - 1 : std::max(file.rank, 0);
        MapRow& row = m_rows[number];
        m_places[id] = {number, {row.bytes, checkedAdd(row.bytes, drawnSize(id, familyOfFile[id]->usualSize))}};
        row.bytes = m_places[id].bytes.end;
        worsen(row.status, file);
        m_filesOfRow[number].push_back(id);
    }
}

Index ShardMapIndex::drawnSize(FileId id, Index usualSize) const {
    const File& file = m_layout->files[id];
    if (file.status == FileStatus::Ok || file.status == FileStatus::Stray)
        return std::max<Index>(file.stamp.size, 1);
    Index needed = 0;
    for (const Record& record : file.records)
        needed = std::max(needed, checkedAdd(record.offset, record.bytes));
    for (const LocatedPiece& located : m_pieces.in(id))
        if (located.piece.address.record < 0)
            needed = checkedAdd(needed, extentOf(located));
    return std::max({needed, file.stamp.size, usualSize, Index{1}});
}

const Tensor& ShardMapIndex::tensorNamed(std::string_view name) const {
    const Tensor* tensor = m_byName.find(name);
    if (!tensor)
        refuse("{} has no tensor '{}'", m_layout->folder.string(), name);
    return *tensor;
}

std::vector<ShardMapIndex::Span> ShardMapIndex::spansOf(FileId id) const {
    const File& file = m_layout->files[id];
    std::vector<Span> spans;
    Index cursor = 0;
    // Views may overlap; the bytes go to the first.
    const auto extendTo = [&](Index end, ByteUse use, const LocatedPiece& located = {}) {
        if (end > cursor)
            spans.push_back({{std::exchange(cursor, end), end}, use, located});
    };
    const std::vector<LocatedPiece> pieces = m_pieces.in(id);
    const auto piecesOf = [&](int record) {
        return std::ranges::equal_range(pieces, record, {},
                                        [](const LocatedPiece& located) { return located.piece.address.record; });
    };
    spans.reserve(pieces.size() + 2 * file.records.size() + 1);
    std::vector<int> order(file.records.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int record) { return file.records[record].offset; });
    for (const int number : order) {
        const Record& record = file.records[number];
        extendTo(record.offset, ByteUse::Header);
        for (const LocatedPiece& located : piecesOf(number)) {
            const Index begin = m_layout->byteOffsetOf(located.piece.address, located.content->dtype);
            const Index end = begin + extentOf(located);
            extendTo(begin, useOf(record.slack));
            extendTo(end - trailingPaddingOf(located), ByteUse::Tensor, located);
            extendTo(end, ByteUse::Padding);
        }
        extendTo(record.offset + record.bytes, useOf(record.slack));
    }
    // Where they lay is unknown, so they are drawn role by role.
    for (const auto& [role, dtype] : m_kindKeys)
        for (const LocatedPiece& located : piecesOf(-1))
            if (located.content->role == role && located.content->dtype == dtype)
                extendTo(cursor + extentOf(located), ByteUse::Tensor, located);
    extendTo(m_places[id].bytes.size(), file.status == FileStatus::Ok      ? ByteUse::Header
                                        : file.status == FileStatus::Stray ? ByteUse::Unused
                                                                           : ByteUse::Lost);
    return spans;
}

int ShardMapIndex::rowToShow(Range rows) const {
    const auto shown =
        std::ranges::max_element(m_rows.begin() + rows.begin, m_rows.begin() + rows.end, {},
                                 [](const MapRow& row) { return std::pair(row.status != "ok", row.bytes); });
    return static_cast<int>(shown - m_rows.begin());
}

MapStrip ShardMapIndex::strip(int row, Range bytes, int columns) const {
    MapStrip strip{.row = row};
    const Index columnBytes = std::max<Index>(1, bytes.size() / columns);
    StripBuilder builder(strip, columnBytes);
    for (const FileId id : m_filesOfRow[row]) {
        const File& file = m_layout->files[id];
        const Range place = m_places[id].bytes;
        if (intersect(place, bytes).empty())
            continue;
        if (place.size() >= columnBytes || file.status != FileStatus::Ok)
            strip.files.push_back({file.name, place.begin, place.end, file.stamp.size, nameOf(file.status)});
        for (const Span& span : spansOf(id)) {
            const Range along{place.begin + span.bytes.begin, place.begin + span.bytes.end};
            if (intersect(along, bytes).empty())
                continue;
            if (span.use == ByteUse::Tensor)
                builder.add(along, numberOf(*span.located.tensor), kindOf(*span.located.content));
            else
                builder.add(along, -static_cast<int>(span.use), 0);
        }
    }
    return strip;
}

std::optional<PieceInfo> ShardMapIndex::pieceAt(int row, Index position) const {
    for (const FileId id : m_filesOfRow[row]) {
        const Range place = m_places[id].bytes;
        if (position < place.begin || position >= place.end)
            continue;
        for (const Span& span : spansOf(id))
            if (position - place.begin < span.bytes.end)
                return span.use == ByteUse::Tensor ? describe(span.located) : describe(id, span);
    }
    return {};
}

PieceInfo ShardMapIndex::describe(const LocatedPiece& located) const {
    const Address& address = located.piece.address;
    if (address.record >= 0) {
        const Index begin = m_layout->byteOffsetOf(address, located.content->dtype);
        return describe(address.file,
                        {{begin, begin + extentOf(located) - trailingPaddingOf(located)}, ByteUse::Tensor, located});
    }
    for (const Span& span : spansOf(address.file))
        if (span.located.part == located.part && span.located.piece.range == located.piece.range)
            return describe(address.file, span);
    return describe(address.file, {{}, ByteUse::Tensor, located});
}

PieceInfo ShardMapIndex::describe(FileId id, const Span& span) const {
    const File& file = m_layout->files[id];
    const Place& place = m_places[id];
    PieceInfo info{.use = span.use,
                   .rank = file.rank,
                   .file = file.name,
                   .status = nameOf(file.status),
                   .row = place.row,
                   .begin = place.bytes.begin + span.bytes.begin,
                   .end = place.bytes.begin + span.bytes.end};
    if (span.use == ByteUse::Tensor ? span.located.piece.address.record >= 0 : span.use != ByteUse::Lost)
        info.byteOffset = span.bytes.begin;
    if (span.use == ByteUse::Tensor) {
        info.tensor = span.located.tensor->name;
        info.role = span.located.content->role;
        info.dtype = nameOf(span.located.content->dtype);
        info.replica = static_cast<int>(span.located.replica);
        describeElements(span.located, info);
    }
    return info;
}

} // namespace shardscope
