#include "engine/analysis/probe.h"

#include "engine/analysis/damage.h"
#include "engine/analysis/sweep.h"
#include "engine/analysis/values.h"
#include "engine/checkpoint/overlap.h"
#include "kernels/statistics.h"

#include <cmath>

namespace shardscope {
namespace {

Box cellAt(const Shape& index) {
    return {index, Shape(index.size(), 1)};
}

PickedValue pickSignal(Probe& probe, const Signal& signal, const Box& cell) {
    PickedValue picked{.signal = signal.name, .replica = static_cast<Index>(signal.replica.value_or(0))};
    picked.dtype = nameOf(signal.second ? DType::F32 : signal.content->dtype);
    picked.error = lossIn(probe.layout().whole(), [&] { picked.value = readBox(probe.files(), signal, cell).front(); });
    if (signal.second || signal.content->replicas.empty())
        return picked;
    OverlapFinder().forEach(signal.content->replicas[picked.replica], cell, [&](const Overlap& overlap) {
        Address address = overlap.piece.address;
        address.element = overlap.element;
        picked.rank = probe.layout().files[address.file].rank;
        picked.file = probe.layout().files[address.file].name;
        if (address.record >= 0)
            picked.byteOffset = probe.layout().byteOffsetOf(address, signal.content->dtype);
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

/// The flat elements that were found so far.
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

Extremes findExtremes(Probe& probe, Range range, bool untilNonFinite, Task& task) {
    constexpr Index batchElements = 64 * chunkElements;
    const Shape strides = contiguousStrides(probe.shape());
    auto readers = perWorker<Probe::Reader>(probe);
    Extremes total;
    for (Index at = range.begin; at < range.end && !(untilNonFinite && total.nonFinite != Extremes::none);
         at += batchElements) {
        sweep({{0, intersect(range, {at, at + batchElements})}}, [&](const Stretch& chunk, int worker) -> Fold {
            Extremes found;
            for (const Box& box : boxesOf(chunk.range, probe.shape())) {
                probe.splitByLoss(box, [&](const Box& part, bool lost) {
                    if (!lost)
                        lossIn(probe.whole(),
                               [&] { found.add(kernels::tally(readers[worker].read(part)), part, strides); });
                });
            }
            task.advance(bytesOf(probe.signal().content->dtype, chunk.range.size()));
            return [&total, found] { total.add(found); };
        });
    }
    return total;
}

} // namespace

Probe::Probe(const Layout& layout, const Layout* baseline, const SignalRef& values)
    : m_signal(requireSignal(layout, requireTensor(layout, values.tensor), values.signal)), m_files(layout),
      m_baselineFiles(baseline ? *baseline : layout), m_whole(layout.whole() && (!baseline || baseline->whole())) {
    chooseReplica(m_signal, values.replica);
    if (!baseline)
        return;
    m_baseline = counterpartOf(m_signal, *baseline, baseline->find(values.tensor));
    if (values.replica && *values.replica < std::ssize(m_baseline->content->replicas))
        m_baseline->replica = m_signal.replica;
}

Probe::Reader::Reader(Probe& probe)
    : m_probe(probe), m_reader(probe.m_files), m_baselineReader(probe.m_baselineFiles) {}

std::span<const float> Probe::Reader::read(const Box& box) {
    m_values.resize(elementsOf(box.size));
    m_reader.read(m_probe.m_signal, box, m_values.data());
    if (m_probe.m_baseline) {
        m_baseline.resize(m_values.size());
        m_baselineReader.read(*m_probe.m_baseline, box, m_baseline.data());
        std::ranges::transform(m_values, m_baseline, m_values.begin(), std::minus<>());
    }
    return m_values;
}

void Probe::splitByLoss(const Box& box, const std::function<void(const Box&, bool)>& visit) const {
    const std::vector<Replica>& replicas = m_signal.content->replicas;
    if (m_whole || replicas.empty())
        return visit(box, replicas.empty());
    OverlapFinder().forEach(replicas[m_signal.replica.value_or(0)], box,
                            [&](const Overlap& overlap) { visit(overlap.box, overlap.piece.address.record < 0); });
}

PickReply pickElement(Probe& probe, const PickRequest& request) {
    constexpr std::size_t mostReplicas = 16;
    const Tensor& tensor = *probe.signal().tensor;
    PickReply reply{.tensor = tensor.name, .index = indexOf(request, tensor)};
    reply.element = dot(reply.index, contiguousStrides(tensor.shape));
    const Box cell = cellAt(reply.index);
    lossIn(probe.whole(), [&] { reply.shown = double{Probe::Reader(probe).read(cell).front()}; });
    for (const std::string& name : signalsOf(tensor)) {
        Signal signal = requireSignal(probe.layout(), tensor, name);
        const std::size_t replicas = signal.second ? 0 : signal.content->replicas.size();
        if (replicas == 0)
            reply.values.push_back(pickSignal(probe, signal, cell));
        for (std::size_t replica = 0; replica < replicas; ++replica) {
            signal.replica = replica;
            if (replica < mostReplicas || (name == probe.signal().name && replica == probe.signal().replica))
                reply.values.push_back(pickSignal(probe, signal, cell));
        }
    }
    return reply;
}

SearchReply searchElement(Probe& probe, const SearchRequest& request, Task& task) {
    const Index count = elementsOf(probe.shape());
    task.begin("Searching", bytesOf(probe.signal().content->dtype, count));
    SearchReply reply;
    Index element = Extremes::none;
    if (request.goal == SearchGoal::NextNonFinite) {
        const Index start = std::clamp<Index>(request.after.value_or(-1), -1, count - 1) + 1;
        element = findExtremes(probe, {start, count}, true, task).nonFinite;
        if (element == Extremes::none) {
            element = findExtremes(probe, {0, start}, true, task).nonFinite;
            reply.wrapped = element != Extremes::none;
        }
    } else {
        const Extremes found = findExtremes(probe, {0, count}, false, task);
        element = request.goal == SearchGoal::Min   ? found.min.second
                  : request.goal == SearchGoal::Max ? found.negatedMax.second
                                                    : std::min(found.min, found.negatedMax).second;
    }
    if (element != Extremes::none) {
        reply.element = element;
        reply.index = unflatten(element, probe.shape());
        reply.value = Probe::Reader(probe).read(cellAt(reply.index)).front();
    }
    return reply;
}

} // namespace shardscope
