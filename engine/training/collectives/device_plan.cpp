#include "engine/training/collectives/device_plan.h"

#include <algorithm>
#include <numeric>

namespace shardscope::training {
namespace {

using Function = NcclCall::Function;

/// Empty parts are left out, which both sides know from the counts.
void addCallPerPart(std::vector<NcclCall>& calls, Function function, std::span<const Index> counts) {
    Index start = 0;
    for (int peer = 0; peer < std::ssize(counts); start += counts[peer++])
        if (counts[peer] > 0)
            calls.push_back({function, counts[peer], start, start, peer});
}

Index total(std::span<const Index> counts) {
    return std::accumulate(counts.begin(), counts.end(), Index{0});
}

Range ownPart(const CollectiveShape& shape) {
    const Index start = total(shape.counts.first(shape.rank));
    return {start, start + shape.counts[shape.rank]};
}

} // namespace

std::vector<NcclCall> ncclCallsOf(const CollectiveShape& shape) {
    std::vector<NcclCall> calls;
    if (shape.kind == CollectiveKind::AllToAll) {
        addCallPerPart(calls, Function::Send, shape.counts);
        addCallPerPart(calls, Function::Recv, shape.outputCounts);
        return calls;
    }
    if (shape.elements == 0)
        return calls;
    if (shape.kind == CollectiveKind::AllReduce)
        return {{Function::AllReduce, shape.elements}};

    const bool gathers = shape.kind == CollectiveKind::AllGather;
    const Range own = ownPart(shape);
    if (std::count(shape.counts.begin(), shape.counts.end(), own.size()) < std::ssize(shape.counts))
        addCallPerPart(calls, gathers ? Function::Broadcast : Function::Reduce, shape.counts);
    else if (gathers)
        calls.push_back({Function::AllGather, own.size(), own.begin, 0});
    else
        calls.push_back({Function::ReduceScatter, own.size(), 0, own.begin});
    return calls;
}

HostCopies hostCopiesOf(const CollectiveShape& shape) {
    const Range all{0, shape.elements};
    if (shape.kind == CollectiveKind::AllToAll)
        return {all, {0, total(shape.outputCounts)}};
    return {shape.kind == CollectiveKind::AllGather ? ownPart(shape) : all,
            shape.kind == CollectiveKind::ReduceScatter ? ownPart(shape) : all};
}

} // namespace shardscope::training
