#include "engine/layout/tensor_reader.h"

#include "engine/layout/expression.h"
#include "engine/layout/overlap.h"
#include "engine/layout/read_ahead.h"

#include <cstring>

namespace shardscope {
namespace {

constexpr Index scratchBytes = 512 << 10;
/// Reading over a gap of this size costs about as much as one more system call.
constexpr Index cheapGapBytes = 8 << 10;
/// Up to this many tensor-parallel ranks each read all of a split matrix, as parallel file systems punish a read a row.
constexpr Index mostReadOver = 16;

/// One axis of a strided copy, with steps in bytes.
struct Axis {
    Index count;
    Index from;
    Index to;
};

/// A copy of `run` contiguous bytes at every position of the axes, outermost first.
struct Pattern {
    std::vector<Axis> axes;
    Index run;
};

Pattern patternOf(const Shape& size, const Shape& from, const Shape& to, Index width) {
    Pattern pattern{{}, width};
    for (std::size_t axis = 0; axis < size.size(); ++axis)
        if (size[axis] > 1)
            pattern.axes.push_back({size[axis], from[axis] * width, to[axis] * width});
    while (!pattern.axes.empty() && pattern.axes.back().from == pattern.run && pattern.axes.back().to == pattern.run) {
        pattern.run *= pattern.axes.back().count;
        pattern.axes.pop_back();
    }
    std::ranges::stable_sort(pattern.axes, std::greater(), &Axis::from);
    return pattern;
}

void scatter(std::span<const Axis> axes, Index run, const std::byte* from, std::byte* to) {
    if (axes.empty()) {
        std::memcpy(to, from, run);
        return;
    }
    for (Index i = 0; i < axes.front().count; ++i)
        scatter(axes.subspan(1), run, from + i * axes.front().from, to + i * axes.front().to);
}

std::byte* room(std::vector<std::byte>& buffer, Index bytes) {
    if (std::ssize(buffer) < bytes)
        buffer.resize(bytes);
    return buffer.data();
}

} // namespace

class TensorReader::Gatherer {
public:
    Gatherer(TensorReader& owner, SourceFiles& files) : m_owner(owner), m_files(files) {}

    void read(const Values& values, const Slice& slice, Range range, DType as, std::byte* out) {
        if (range.begin < 0 || range.end > elementsOf(slice.shape))
            refuse("{} has no elements {} to {}", values.tensor.name, range.begin, range.end);
        if (range.empty())
            return;
        const Content& content = values.content;
        if (const Expression* expression = expressionOf(values)) {
            expression->evaluate(values, m_owner, slice, range, as, out);
        } else if (values.replica.value_or(0) >= content.replicas.size()) {
            fail("{} ({}) has no data", values.tensor.name, content.role);
        } else if (as == content.dtype) {
            gather(values, slice, range, out);
        } else {
            // Reading in steps converts the values while they are still in the cache.
            const Index step = scratchBytes / bytesOf(content.dtype, 1);
            for (Index at = range.begin; at < range.end; at += step) {
                const Range part{at, std::min(at + step, range.end)};
                std::byte* stored = room(m_stored, bytesOf(content.dtype, part.size()));
                gather(values, slice, part, stored);
                convertElements(content.dtype, stored, as, out + bytesOf(as, at - range.begin), part.size());
            }
        }
    }

private:
    void gather(const Values& values, const Slice& slice, Range range, std::byte* out) {
        const Replica& replica = values.content.replicas[values.replica.value_or(0)];
        const DType dtype = values.content.dtype;
        Index missing = 0;
        const Part* part = flatPart(replica, values.tensor.shape);
        if (part && isFull(slice, values.tensor.shape)) {
            missing = range.size() - gatherFlat(*part, dtype, range, out);
        } else {
            if (bitsOf(dtype) % 8 != 0)
                refuse("{} has {}-bit elements, which can only be copied as a full tensor", values.tensor.name,
                       bitsOf(dtype));
            const std::vector<Block> blocks = blocksIn(slice, range);
            for (const Block& block : blocks)
                missing += elementsOf(block.box.size);
            if (missing < range.size())
                std::memset(out, 0, bytesOf(dtype, range.size()));
            const Shape strides = contiguousStrides(slice.shape);
            const Index width = bytesOf(dtype, 1);
            for (const Block& block : blocks) {
                const Index shift = dot(block.local, strides) - dot(block.box.offset, strides) - range.begin;
                m_overlaps.forEach(replica, block.box, [&](const Overlap& overlap) {
                    Pattern pattern = patternOf(overlap.box.size, overlap.strides, strides, width);
                    copy(overlap.piece.address, overlap.element * width, pattern.axes, pattern.run,
                         out + (dot(overlap.box.offset, strides) + shift) * width);
                    missing -= elementsOf(overlap.box.size);
                });
            }
        }
        if (missing != 0)
            fail("{} ({}): its pieces {}", values.tensor.name, values.content.role,
                 missing > 0 ? "leave a gap" : "overlap");
    }

    Index gatherFlat(const Part& part, DType dtype, Range range, std::byte* out) {
        Index found = 0;
        part.placement.forEachPiece(range, [&](const Piece& piece) {
            const Range common = intersect(piece.range, range);
            const Index element = piece.address.element + common.begin - piece.range.begin;
            if (element * bitsOf(dtype) % 8 != 0)
                refuse("{}-bit elements cannot be read from the middle of a byte", bitsOf(dtype));
            m_files.read(piece.address.file, piece.address.record, bytesOf(dtype, element),
                         std::span(out + bytesOf(dtype, common.begin - range.begin), bytesOf(dtype, common.size())));
            found += common.size();
        });
        return found;
    }

    /// Reads the pattern's entire extent at once where it is dense enough, and otherwise halves it.
    void copy(const Address& address, Index offset, std::span<Axis> axes, Index run, std::byte* to) {
        while (!axes.empty() && axes.front().count == 1)
            axes = axes.subspan(1);
        if (axes.empty())
            return m_files.read(address.file, address.record, offset, std::span(to, run));
        Index extent = run;
        Index runs = 1;
        for (const Axis& axis : axes) {
            extent += (axis.count - 1) * axis.from;
            runs *= axis.count;
        }
        if (extent <= scratchBytes && extent <= runs * std::max(run + cheapGapBytes, run * mostReadOver)) {
            m_files.read(address.file, address.record, offset, std::span(room(m_extent, extent), extent));
            return scatter(axes, run, m_extent.data(), to);
        }
        const Axis outer = axes.front();
        const Index half = outer.count / 2;
        axes.front().count = half;
        copy(address, offset, axes, run, to);
        axes.front().count = outer.count - half;
        copy(address, offset + half * outer.from, axes, run, to + half * outer.to);
        axes.front() = outer;
    }

    TensorReader& m_owner;
    ReadAhead m_files;
    OverlapFinder m_overlaps;
    std::vector<std::byte> m_stored;
    std::vector<std::byte> m_extent;
};

TensorReader::TensorReader(SourceFiles& files) : m_gatherer(std::make_unique<Gatherer>(*this, files)) {}

TensorReader::~TensorReader() = default;

const std::byte* TensorReader::cached(const CacheKey& key, Index bytes,
                                      const std::function<void(std::byte*)>& compute) {
    constexpr std::size_t capacity = 3;
    for (const auto& [known, values] : m_cache)
        if (known == key)
            return values.get();
    auto values = std::make_unique_for_overwrite<std::byte[]>(bytes);
    compute(values.get());
    if (m_cache.size() == capacity)
        m_cache.erase(m_cache.begin());
    return m_cache.emplace_back(key, std::move(values)).second.get();
}

void TensorReader::read(const Values& values, Range range, DType as, std::byte* out) {
    m_gatherer->read(values, *fullSlice(values.tensor.shape), range, as, out);
}

void TensorReader::read(const Values& values, const Box& box, DType as, std::byte* out) {
    const Shape& shape = values.tensor.shape;
    if (elementsOf(box.size) == 0)
        return;
    if (box.size.size() != shape.size() || box.offset.size() != shape.size() || intersect(box, fullBox(shape)) != box)
        refuse("{} of shape {} has no box {} at {}", values.tensor.name, formatShape(shape), formatShape(box.size),
               formatShape(box.offset));
    m_gatherer->read(values, *boxSlice(box), {0, elementsOf(box.size)}, as, out);
}

void TensorReader::read(const Values& values, const Slice& slice, Range range, DType as, std::byte* out) {
    m_gatherer->read(values, slice, range, as, out);
}

} // namespace shardscope
