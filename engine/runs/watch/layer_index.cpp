#include "engine/runs/watch/layer_index.h"

#include "engine/support/file.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr const char* layerIndexName = "layers-index.json";

bool fitsFiles(const LayerIndex& index, const RunFolder& run) {
    const Attempt attempt = run.attempt(index.attempt);
    if (index.version != LayerIndex().version || attempt.started != index.started || index.restarts < 0 ||
        std::ssize(index.offsets) != attempt.ranks)
        return false;
    for (int rank = 0; const Index offset : index.offsets)
        if (const fs::path file = run.rankFile(index.attempt, rank++, "layers.jsonl");
            offset != 0 && static_cast<std::uintmax_t>(offset) > fs::file_size(file))
            return false;
    const auto isLayer = [&](int layer) { return layer >= 0 && layer < std::ssize(index.layers); };
    const auto isLevel = [](char level) { return level >= '0' && level <= '0' + health_level::notFinite; };
    return std::ranges::all_of(index.samples, [&](const SampleDigest& sample) {
        return sample.lines.size() % 4 == 0 && std::ranges::none_of(sample.lines, [](Index n) { return n < 0; }) &&
               sample.levels.size() <= index.layers.size() && std::ranges::all_of(sample.levels, isLevel) &&
               std::ranges::all_of(sample.outliers, isLayer);
    });
}

} // namespace

std::optional<LayerIndex> readLayerIndex(const RunFolder& run) try {
    auto index = fromJson<LayerIndex>(readJson(run.path() / layerIndexName));
    return fitsFiles(index, run) ? std::optional(std::move(index)) : std::nullopt;
} catch (const std::runtime_error&) {
    return std::nullopt;
}

void writeLayerIndex(const RunFolder& run, const LayerIndex& index) try {
    replaceFile(run.path() / layerIndexName, toText(toJson(index)));
} catch (const std::runtime_error&) {
    return;
}

} // namespace shardscope
