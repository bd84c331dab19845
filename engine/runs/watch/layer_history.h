#pragma once

#include "engine/runs/watch/layer_index.h"

#include <array>
#include <cmath>
#include <map>

namespace shardscope {

/// Joins the sums that each rank has made of its own shard. A layer counts only once its shards add up to all its
/// elements, so a rank that is late or lost never makes a norm look smaller. Of most samples only a digest is
/// kept, and their sums are read again when they are asked for.
class LayerHistory {
public:
    explicit LayerHistory(RunFolder run) : m_run(std::move(run)) {}

    /// Fixes the order of the layers. Others follow as they are first seen.
    void order(const std::vector<std::string>& layers);
    /// `line` tells where the event is, as in SampleDigest.
    void add(const LayersEvent& event, const std::array<Index, 4>& line);
    void dropAfter(Index step);
    /// Frees the sums of older samples, to which no rank is expected to add.
    void settleBefore(Index step);
    /// These two exchange the layers and samples of an index.
    void restore(LayerIndex index);
    void store(LayerIndex& index) const;

    /// Lists the steps that have a complete layer.
    std::vector<Index> steps() const;
    /// Returns the last sample up to the step. One that some ranks have yet to write gives way to the one before.
    RunLayersReply upTo(Index step) const;
    std::vector<LayerSample> layersAt(Index step) const;

    const std::vector<std::string>& names() const { return m_names; }
    /// A layer's level is from how much it has grown since the sample before.
    const SampleDigest& digestAt(Index step) const;
    /// Gives those changes for the first sample from the step on.
    std::vector<LayerSuspect> changesFrom(Index step) const;

private:
    struct Sums {
        int layer = 0;
        Index total = 0;
        Index elements = 0;
        double weights = 0;
        double gradients = 0;
        double updates = 0;
        bool lacksUpdates = false;
        double directions = 0;
        Index active = 0;
        std::array<float, 2> expAvg{INFINITY, -INFINITY};
        std::array<float, 2> expAvgSq{INFINITY, -INFINITY};
        std::array<Index, 3> nonFinite{};

        bool complete() const { return elements == total; }
    };
    int numberOf(const std::string& layer);
    void join(const LayersEvent& event, std::vector<Sums>& sample) const;
    std::vector<Sums>& sumsAt(Index step) const;
    /// Calls `visit(sums, change, what)` for each complete layer.
    template <class Visit>
    void visitChanges(Index step, Visit visit) const;

    RunFolder m_run;
    std::vector<std::string> m_names;
    std::map<std::string, int> m_numbers;
    mutable std::map<Index, SampleDigest> m_samples;
    /// Each step has its sums in the order of their layers.
    mutable std::map<Index, std::vector<Sums>> m_sums;
};

} // namespace shardscope
