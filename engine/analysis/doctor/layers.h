#pragma once

#include "engine/analysis/doctor/examination.h"
#include "engine/messages/analysis.h"

namespace shardscope {

/// Returns "h.3" for "h.3.mlp.weight", and "wte" for "wte.weight".
std::string_view layerOf(std::string_view tensorName);

struct Layer {
    LayerStatistics statistics;
    /// An element is active if it ever got a gradient.
    double activeUpdateRms = 0;
    Index activeElements = 0;
    const Evidence* mostUpdated = nullptr;
    /// The change is from the earlier checkpoint. Its update ratio and score are not filled in.
    LayerChange change;
};

/// Returns the layers in the model's order. The examination must outlive them.
std::vector<Layer> layersOf(const Examination& examination);

/// Returns the layers that both checkpoints have, the most unusual change first.
std::vector<LayerChange> rankChanges(const std::vector<LayerStatistics>& before, const std::vector<Layer>& after);

struct UpdateSize {
    std::string layer;
    /// These are about the elements that ever got a gradient.
    double rms = 0;
    Index elements = 0;
};

struct UpdateOutlier {
    std::size_t layer = 0;
    bool isHigh = false;
    Finding finding;
};

/// Finds the layers whose update is far from the median layer's, the largest first.
std::vector<UpdateOutlier> findUpdateOutliers(const std::vector<UpdateSize>& layers);

/// Counts only finite values above zero, and returns 0 without any. Of two middle values it takes the lower.
double medianOfPositive(std::vector<double> values);

} // namespace shardscope
