#pragma once

#include "engine/messages/health.h"
#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// What is asked of one step's sample at every look, and where the sample itself is.
struct SampleDigest {
    Index step = 0;
    /// Each of its lines has four numbers: the attempt, the rank, the offset and the length.
    std::vector<Index> lines;
    /// Each layer has its level on the health map, written as in HealthMap. This is empty until it is worked out.
    std::string levels;
    int completeLayers = 0;
    /// A weight or moment is not finite.
    bool nonFinite = false;
    /// These layers' updates are far above the median layer's.
    std::vector<int> outliers;
    SHARDSCOPE_FIELDS(step, lines, levels, completeLayers, nonFinite, outliers)
};

/// The digests of a run's samples up to some point, which spare the next reader gigabytes of events.
struct LayerIndex {
    int version = 1;
    int attempt = 0;
    double started = 0;
    /// The script had started again this often within the attempt.
    Index restarts = 0;
    /// Each rank's file of that attempt has been read this far.
    std::vector<Index> offsets;
    std::vector<std::string> layers;
    std::vector<SampleDigest> samples;
    SHARDSCOPE_FIELDS(version, attempt, started, restarts, offsets, layers, samples)
};

/// Returns nothing unless the run has an index that fits its files.
std::optional<LayerIndex> readLayerIndex(const RunFolder& run);
/// Does nothing where the folder cannot be written to, as the events alone tell the same.
void writeLayerIndex(const RunFolder& run, const LayerIndex& index);

} // namespace shardscope
