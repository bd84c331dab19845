#pragma once

// An examination's evidence, summed by layer.

#include "engine/analysis/doctor/examination.h"
#include "engine/messages/analysis.h"

namespace shardscope {

/// "h.3" for "h.3.mlp.weight", and "wte" for "wte.weight".
std::string_view layerOf(std::string_view tensorName);

struct Layer {
    LayerStatistics statistics;
    /// The root mean square of the update over the elements that ever got a gradient, and how many those are.
    double activeUpdateRms = 0;
    Index activeElements = 0;
    /// The tensor with the largest updates.
    const Evidence* mostUpdated = nullptr;
    /// Since the earlier checkpoint, without update ratio and score.
    LayerChange change;
};

/// In the model's order. The examination must outlive them.
std::vector<Layer> layersOf(const Examination& examination);

/// The layers that both checkpoints have, the most unusual change first.
std::vector<LayerChange> rankChanges(const std::vector<LayerStatistics>& before, const std::vector<Layer>& after);

/// Of those that are finite and above zero; 0 if none is. Of two middle values, the lower.
double medianOfPositive(std::vector<double> values);

} // namespace shardscope
