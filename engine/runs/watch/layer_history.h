#pragma once

#include "engine/messages/health.h"

#include <array>
#include <cmath>
#include <map>

namespace shardscope {

/// Joins the sums that each rank has made of its own shard. A layer counts only once its shards add up to all its
/// elements, so a rank that is late or lost never makes a norm look smaller.
class LayerHistory {
public:
    /// Fixes the order of the layers. Others follow as they are first seen.
    void order(const std::vector<std::string>& layers);
    void add(const LayersEvent& event);
    void dropAfter(Index step);

    /// Lists the steps that have a complete layer.
    std::vector<Index> steps() const;
    /// Returns the last sample up to the step. One that some ranks have yet to write gives way to the one before.
    RunLayersReply upTo(Index step) const;
    std::vector<LayerSample> layersAt(Index step) const;

    const std::vector<std::string>& names() const { return m_names; }
    /// Gives each of names() its level on the health map, from how much it has grown since the sample before.
    const std::vector<std::uint8_t>& levelsAt(Index step) const { return digestAt(step).levels; }
    /// Gives those changes for the first sample from the step on.
    std::vector<LayerSuspect> changesFrom(Index step) const;
    /// Tells whether a weight or moment is not finite, or an update is far above the median layer's.
    bool isNotableAt(Index step) const { return digestAt(step).isNotable; }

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
    /// What is asked for at every look is worked out once, as a long run has millions of sums.
    struct Digest {
        std::vector<std::uint8_t> levels;
        bool isNotable = false;
    };
    int numberOf(const std::string& layer);
    const Digest& digestAt(Index step) const;
    /// Calls `visit(sums, change, what)` for each complete layer.
    template <class Visit>
    void visitChanges(Index step, Visit visit) const;

    std::vector<std::string> m_names;
    std::map<std::string, int> m_numbers;
    /// Each step has its sums in the order of their layers.
    std::map<Index, std::vector<Sums>> m_samples;
    mutable std::map<Index, Digest> m_digests;
};

} // namespace shardscope
