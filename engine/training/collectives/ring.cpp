#include "engine/training/collectives/ring.h"

namespace shardscope::training {

void Ring::run(const Collective& collective) const {
    const at::Tensor& buffer = collective.buffer;
    switch (collective.kind) {
    case CollectiveKind::AllReduce: {
        std::vector<Index> counts(size, buffer.numel() / size);
        counts.back() += buffer.numel() % size;
        reduceScatter(buffer, counts);
        return allGather(buffer, counts);
    }
    case CollectiveKind::ReduceScatter:
        return reduceScatter(buffer, collective.counts);
    case CollectiveKind::AllGather:
        return allGather(buffer, collective.counts);
    case CollectiveKind::AllToAll:
        return allToAll(collective);
    }
}

/// Each part goes once around the ring and ends at its owner. The libraries' own would first copy the buffer.
void Ring::reduceScatter(const at::Tensor& buffer, const std::vector<Index>& counts) const {
    const std::vector<at::Tensor> parts = buffer.split_with_sizes(counts);
    const Index segment = segmentBytes / buffer.element_size();
    const Index longest = std::ranges::max(counts);
    const at::Tensor scratch = buffer.new_empty({std::min(segment, longest)});
    for (Index begin = 0; begin < longest; begin += segment) {
        for (int hop = 1; hop < size; ++hop) {
            const at::Tensor sum = parts[neighbour(-hop - 1)].slice(0, begin, begin + segment);
            const at::Tensor arrived = scratch.narrow(0, 0, sum.numel());
            passOn(parts[neighbour(-hop)].slice(0, begin, begin + segment), arrived);
            sum.add_(arrived);
        }
    }
}

void Ring::allGather(const at::Tensor& buffer, const std::vector<Index>& counts) const {
    const std::vector<at::Tensor> parts = buffer.split_with_sizes(counts);
    for (int hop = 0; hop + 1 < size; ++hop)
        passOn(parts[neighbour(-hop)], parts[neighbour(-hop - 1)]);
}

void Ring::allToAll(const Collective& collective) const {
    const std::vector<at::Tensor> sent = collective.buffer.split_with_sizes(collective.counts);
    const std::vector<at::Tensor> received = collective.output.split_with_sizes(collective.outputCounts);
    received[rank].copy_(sent[rank]);
    Messages sends;
    Messages receives;
    for (int distance = 1; distance < size; ++distance) {
        sends.emplace_back(sent[neighbour(distance)], neighbour(distance));
        receives.emplace_back(received[neighbour(-distance)], neighbour(-distance));
    }
    exchange(std::move(sends), std::move(receives));
}

void Ring::passOn(const at::Tensor& sent, const at::Tensor& received) const {
    exchange({{sent, neighbour(1)}}, {{received, neighbour(-1)}});
}

void Ring::exchange(Messages sends, Messages receives) const {
    for (Messages* messages : {&sends, &receives})
        std::erase_if(*messages, [](const Message& message) { return message.first.numel() == 0; });
    transfer(sends, receives);
}

} // namespace shardscope::training
