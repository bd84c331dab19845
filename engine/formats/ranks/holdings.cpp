#include "engine/formats/ranks/holdings.h"

#include "engine/layout/overlap.h"

#include <algorithm>
#include <map>

namespace shardscope::ranks {
namespace {

/// Gives the slice as one run of the flattened tensor, if it is one.
std::optional<Range> runOf(const Slice& slice, const Shape& shape) {
    if (slice.blocks.size() != 1)
        return std::nullopt;
    const Box& box = slice.blocks.front().box;
    for (std::size_t axis = 1; axis < shape.size(); ++axis)
        if (box.size[axis] != shape[axis])
            return std::nullopt;
    const Index begin = dot(box.offset, contiguousStrides(shape));
    return Range{begin, begin + elementsOf(box.size)};
}

} // namespace

std::vector<Index> Holdings::Holding::region() const {
    std::vector<Index> numbers{range.begin, range.end};
    if (slice) {
        for (const Block& block : slice->blocks) {
            numbers.insert(numbers.end(), block.box.offset.begin(), block.box.offset.end());
            numbers.insert(numbers.end(), block.box.size.begin(), block.box.size.end());
        }
    }
    return numbers;
}

bool Holdings::Holding::hasValuesOf(const Holding& other, const Layout& layout) const {
    if (address.record < 0 || other.address.record < 0)
        return false;
    const Record& own = layout.files[address.file].records[address.record];
    const Record& theirs = layout.files[other.address.file].records[other.address.record];
    return own.crc && own.crc == theirs.crc && own.bytes == theirs.bytes && address.element == other.address.element &&
           strides == other.strides && region() == other.region();
}

void Holdings::add(LayoutBuilder& builder, FileId file, const RankValue& value) {
    if (value.shape != shape || value.dtype != dtype)
        refuse("it is {} {} here, and {} {} on an earlier rank", nameOf(value.dtype), formatShape(value.shape),
               nameOf(dtype), formatShape(shape));
    if (value.sharding.mesh.shape != sharding.mesh.shape)
        refuse("its mesh is {} here, and {} on an earlier rank", formatShape(value.sharding.mesh.shape),
               formatShape(sharding.mesh.shape));
    for (const LocalShard& shard : value.shards) {
        const Address address = builder.addressOf(file, shard.view);
        // FSDP2 pads a short shard to the size of the others.
        if (!sharding.isPlain() && bytesOf(dtype, elementsOf(shard.view.shape)) < shard.view.storage->bytes)
            builder.markPadded(address);
        add(shard.slice, address, shard.view.contiguous() ? Shape() : shard.view.strides);
    }
}

void Holdings::add(Range range, Address address) {
    if (!range.empty())
        m_holdings.push_back({range, address});
}

void Holdings::add(const Slice& slice, Address address, Shape strides) {
    if (const std::optional<Range> run = strides.empty() ? runOf(slice, shape) : std::nullopt)
        return add(*run, address);
    m_holdings.push_back(
        {{0, elementsOf(slice.shape)}, address, std::make_shared<const Slice>(slice), std::move(strides)});
}

void Holdings::addLost(FileId file, const Slice& slice) {
    if (elementsOf(slice.shape) > 0)
        add(slice, {file}, {});
}

std::vector<Index> Holdings::places() const {
    std::vector<Index> numbers = shape;
    for (const Holding& holding : m_holdings) {
        const std::vector<Index> region = holding.region();
        numbers.insert(numbers.end(), {holding.address.file, holding.address.record, holding.address.element,
                                       static_cast<Index>(dtype)});
        numbers.insert(numbers.end(), region.begin(), region.end());
        numbers.insert(numbers.end(), holding.strides.begin(), holding.strides.end());
    }
    const auto isStored = [](const Holding& holding) { return holding.address.record >= 0; };
    return std::ranges::any_of(m_holdings, isStored) ? numbers : std::vector<Index>();
}

bool Holdings::isCopyOf(const Holdings& other, const Layout& layout) const {
    return shape == other.shape && dtype == other.dtype && !m_holdings.empty() &&
           std::ranges::equal(m_holdings, other.m_holdings,
                              [&](const Holding& a, const Holding& b) { return a.hasValuesOf(b, layout); });
}

void Holdings::attach(LayoutBuilder& builder, Tensor& tensor, std::string_view role) const {
    // A copy with the first one's CRC is not read again. Any other becomes a replica, and is compared.
    std::map<std::vector<Index>, std::vector<const Holding*>> copies;
    std::size_t replicas = 1;
    for (const Holding& holding : m_holdings) {
        std::vector<const Holding*>& same = copies[holding.region()];
        if (!same.empty() && holding.hasValuesOf(*same.front(), builder.layout))
            builder.layout.files[holding.address.file].records[holding.address.record].slack = Record::Slack::Duplicate;
        else if (same.empty() || holding.address.record >= 0)
            same.push_back(&holding);
        replicas = std::max(replicas, same.size());
    }
    Content& content = tensor.content(role, dtype);
    const SlicePtr whole = fullSlice(shape);
    for (std::size_t index = 0; index < replicas; ++index) {
        Replica& replica = content.replicas.emplace_back();
        std::vector<Piece> runs;
        for (const auto& [region, same] : copies) {
            const Holding& holding = *same[index < same.size() ? index : 0];
            if (holding.slice)
                replica.push_back(
                    {holding.slice, Placement::single(holding.range.size(), holding.address, holding.strides)});
            else
                runs.push_back({holding.range, holding.address});
        }
        if (!runs.empty() || replica.empty())
            replica.push_back({whole, Placement::listed(std::move(runs))});
    }
}

} // namespace shardscope::ranks
