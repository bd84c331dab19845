#include "engine/analysis/values/sweep.h"

#include <map>

namespace shardscope {

void sweep(const std::vector<SweepRange>& stretches, const std::function<Fold(const SweepRange&, int)>& work,
           Index chunkSize) {
    std::vector<Index> firstChunk{0};
    for (const SweepRange& stretch : stretches)
        firstChunk.push_back(checkedAdd(firstChunk.back(), ceilDiv(stretch.range.size(), chunkSize)));

    std::mutex mutex;
    std::map<Index, Fold> waiting;
    Index next = 0;
    parallelFor(firstChunk.back(), [&](Index chunk, int worker) {
        const auto index = std::ranges::upper_bound(firstChunk, chunk) - firstChunk.begin() - 1;
        const SweepRange& stretch = stretches[index];
        const Index begin = stretch.range.begin + (chunk - firstChunk[index]) * chunkSize;
        Fold fold = work({stretch.item, {begin, begin + std::min(chunkSize, stretch.range.end - begin)}}, worker);

        const std::scoped_lock lock(mutex);
        waiting.emplace(chunk, std::move(fold));
        for (; !waiting.empty() && waiting.begin()->first == next; ++next)
            if (const auto ready = waiting.extract(waiting.begin()); ready.mapped())
                ready.mapped()();
    });
}

} // namespace shardscope
