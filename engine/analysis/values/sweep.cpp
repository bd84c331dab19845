#include "engine/analysis/values/sweep.h"

#include <map>

namespace shardscope {

void sweep(const std::vector<SweepRange>& stretches, const std::vector<SweepSource>& sources,
           const std::function<Fold(const SweepRange&, int)>& work, Index chunkSize) {
    std::vector<Index> firstChunk{0};
    for (const SweepRange& stretch : stretches)
        firstChunk.push_back(checkedAdd(firstChunk.back(), ceilDiv(stretch.range.size(), chunkSize)));

    const auto rangeOf = [&](Index chunk) {
        const auto index = std::ranges::upper_bound(firstChunk, chunk) - firstChunk.begin() - 1;
        const SweepRange& stretch = stretches[index];
        const Index begin = stretch.range.begin + (chunk - firstChunk[index]) * chunkSize;
        return SweepRange{stretch.item, {begin, begin + std::min(chunkSize, stretch.range.end - begin)}};
    };
    std::deque<Prefetch> prefetches;
    for (const SweepSource& source : sources)
        prefetches.emplace_back(source.files, firstChunk.back(),
                                [&](Index chunk, Scout& scout) { source.rehearse(rangeOf(chunk), scout); });

    std::mutex mutex;
    std::map<Index, Fold> waiting;
    Index next = 0;
    parallelFor(firstChunk.back(), [&](Index chunk, int worker) {
        for (Prefetch& prefetch : prefetches)
            prefetch.reach(chunk);
        Fold fold = work(rangeOf(chunk), worker);

        const std::scoped_lock lock(mutex);
        waiting.emplace(chunk, std::move(fold));
        for (; !waiting.empty() && waiting.begin()->first == next; ++next)
            if (const auto ready = waiting.extract(waiting.begin()); ready.mapped())
                ready.mapped()();
    });
}

} // namespace shardscope
