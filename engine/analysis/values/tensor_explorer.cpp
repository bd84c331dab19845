#include "engine/analysis/values/tensor_explorer.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/quantity.h"
#include "engine/analysis/values/sweep.h"
#include "engine/edits/dequantize.h"
#include "engine/layout/expression.h"
#include "engine/layout/overlap.h"
#include "kernels/statistics.h"

#include <cmath>

namespace shardscope {
namespace {

Box cellAt(const Shape& index) {
    return {index, Shape(index.size(), 1)};
}

PickedValue pickQuantity(TensorExplorer& explorer, const Quantity& quantity, const Box& cell) {
    PickedValue picked{.signal = quantity.name, .replica = static_cast<Index>(quantity.replica.value_or(0))};
    picked.dtype = nameOf(quantity.second ? DType::F32 : quantity.content->dtype);
    picked.error =
        damageIn(explorer.layout().whole(), [&] { picked.value = readBox(explorer.files(), quantity, cell).front(); });
    const StoredOrigin origin = storedOriginOf({*quantity.tensor, *quantity.content, quantity.replica.value_or(0)});
    if (quantity.second || origin.values.content.replicas.empty())
        return picked;
    if (const Quantization* quantization = quantizationOf(*quantity.content))
        picked.dtype = quantization->name;
    const Index element = dot(cell.offset, contiguousStrides(quantity.tensor->shape)) / origin.packing;
    OverlapFinder().forEach(
        origin.replica(), cellAt(unflatten(element, origin.values.tensor.shape)), [&](const Overlap& overlap) {
            Address address = overlap.piece.address;
            address.element = overlap.element;
            picked.rank = explorer.layout().files[address.file].rank;
            picked.file = explorer.layout().files[address.file].name;
            if (address.record >= 0)
                picked.byteOffset = explorer.layout().byteOffsetOf(address, origin.values.content.dtype);
        });
    return picked;
}

Shape indexOf(const PickRequest& request, const Tensor& tensor) {
    const Shape& shape = tensor.shape;
    if (request.index.empty()) {
        if (request.element < 0 || request.element >= elementsOf(shape))
            refuse("{} of shape {} has no element {}", tensor.name, formatShape(shape), request.element);
        return unflatten(request.element, shape);
    }
    if (!std::ranges::equal(request.index, shape, [](Index at, Index size) { return at >= 0 && at < size; }))
        refuse("{} of shape {} has no element {}", tensor.name, formatShape(shape), formatShape(request.index));
    return request.index;
}

/// The flat positions of the extreme values that were found so far.
struct Extremes {
    void add(const kernels::Tally& tally, const Box& box, const Shape& strides) {
        const auto flat = [&](Index at) { return dot(box.offset, strides) + dot(unflatten(at, box.size), strides); };
        Extremes found;
        if (tally.finite() > 0)
            found = {{tally.min, flat(tally.minAt)}, {-tally.max, flat(tally.maxAt)}};
        if (tally.nonFinite() > 0)
            found.nonFinite = flat(tally.firstNonFinite);
        add(found);
    }

    void add(const Extremes& other) {
        min = std::min(min, other.min);
        negatedMax = std::min(negatedMax, other.negatedMax);
        nonFinite = std::min(nonFinite, other.nonFinite);
    }

    static constexpr Index none = std::numeric_limits<Index>::max();
    std::pair<float, Index> min{INFINITY, none};
    std::pair<float, Index> negatedMax{INFINITY, none};
    Index nonFinite = none;
};

Extremes findExtremes(TensorExplorer& explorer, Range range, bool untilNonFinite, Task& task) {
    constexpr Index batchElements = 64 * chunkElements;
    const Shape strides = contiguousStrides(explorer.shape());
    auto readers = perWorker<TensorExplorer::Reader>(explorer);
    Extremes total;
    for (Index at = range.begin; at < range.end && !(untilNonFinite && total.nonFinite != Extremes::none);
         at += batchElements) {
        sweep({{0, intersect(range, {at, at + batchElements})}}, {}, [&](const SweepRange& chunk, int worker) -> Fold {
            Extremes found;
            for (const Box& box : boxesOf(chunk.range, explorer.shape())) {
                explorer.splitByDamage(box, [&](const Box& part, bool unreadable) {
                    if (!unreadable)
                        damageIn(explorer.whole(),
                                 [&] { found.add(kernels::tally(readers[worker].read(part)), part, strides); });
                });
            }
            task.advance(bytesOf(explorer.quantity().content->dtype, chunk.range.size()));
            return [&total, found] { total.add(found); };
        });
    }
    return total;
}

} // namespace

TensorExplorer::TensorExplorer(const Layout& layout, const Layout* baseline, const QuantityRef& values)
    : m_quantity(requireQuantity(layout, requireTensor(layout, values.tensor), values.signal)), m_files(layout),
      m_baselineFiles(baseline ? *baseline : layout), m_whole(layout.whole() && (!baseline || baseline->whole())) {
    chooseReplica(m_quantity, values.replica);
    if (!baseline)
        return;
    m_baseline = counterpartOf(m_quantity, *baseline, baseline->find(values.tensor));
    if (values.replica && *values.replica < std::ssize(m_baseline->content->replicas))
        m_baseline->replica = m_quantity.replica;
}

TensorExplorer::Reader::Reader(TensorExplorer& explorer)
    : m_explorer(explorer), m_reader(explorer.m_files), m_baselineReader(explorer.m_baselineFiles) {}

std::span<const float> TensorExplorer::Reader::read(const Box& box) {
    m_values.resize(elementsOf(box.size));
    m_reader.read(m_explorer.m_quantity, box, m_values.data());
    if (m_explorer.m_baseline) {
        m_baseline.resize(m_values.size());
        m_baselineReader.read(*m_explorer.m_baseline, box, m_baseline.data());
        std::ranges::transform(m_values, m_baseline, m_values.begin(), std::minus<>());
    }
    return m_values;
}

void TensorExplorer::splitByDamage(const Box& box, const std::function<void(const Box&, bool)>& visit) const {
    const std::vector<Replica>& replicas = m_quantity.content->replicas;
    if (m_whole || replicas.empty())
        return visit(box, replicas.empty() && !m_quantity.content->expression);
    OverlapFinder().forEach(replicas[m_quantity.replica.value_or(0)], box,
                            [&](const Overlap& overlap) { visit(overlap.box, overlap.piece.address.record < 0); });
}

PickReply pickElement(TensorExplorer& explorer, const PickRequest& request) {
    constexpr std::size_t mostReplicas = 16;
    const Tensor& tensor = *explorer.quantity().tensor;
    PickReply reply{.tensor = tensor.name, .index = indexOf(request, tensor)};
    reply.element = dot(reply.index, contiguousStrides(tensor.shape));
    const Box cell = cellAt(reply.index);
    damageIn(explorer.whole(), [&] { reply.shown = double{TensorExplorer::Reader(explorer).read(cell).front()}; });
    for (const std::string& name : quantitiesOf(tensor)) {
        Quantity quantity = requireQuantity(explorer.layout(), tensor, name);
        const std::size_t replicas = quantity.second ? 0 : quantity.content->replicas.size();
        if (replicas == 0)
            reply.values.push_back(pickQuantity(explorer, quantity, cell));
        for (std::size_t replica = 0; replica < replicas; ++replica) {
            quantity.replica = replica;
            if (replica < mostReplicas || (name == explorer.quantity().name && replica == explorer.quantity().replica))
                reply.values.push_back(pickQuantity(explorer, quantity, cell));
        }
    }
    return reply;
}

SearchReply searchElement(TensorExplorer& explorer, const SearchRequest& request, Task& task) {
    const Index count = elementsOf(explorer.shape());
    task.begin("Searching", bytesOf(explorer.quantity().content->dtype, count));
    SearchReply reply;
    Index element = Extremes::none;
    if (request.goal == SearchGoal::NextNonFinite) {
        const Index start = std::clamp<Index>(request.after.value_or(-1), -1, count - 1) + 1;
        element = findExtremes(explorer, {start, count}, true, task).nonFinite;
        if (element == Extremes::none) {
            element = findExtremes(explorer, {0, start}, true, task).nonFinite;
            reply.wrapped = element != Extremes::none;
        }
    } else {
        const Extremes found = findExtremes(explorer, {0, count}, false, task);
        element = request.goal == SearchGoal::Min   ? found.min.second
                  : request.goal == SearchGoal::Max ? found.negatedMax.second
                                                    : std::min(found.min, found.negatedMax).second;
    }
    if (element != Extremes::none) {
        reply.element = element;
        reply.index = unflatten(element, explorer.shape());
        reply.value = TensorExplorer::Reader(explorer).read(cellAt(reply.index)).front();
    }
    return reply;
}

} // namespace shardscope
