#pragma once

#include "engine/support/fields.h"

namespace shardscope {

inline constexpr int maxRanks = 1 << 17;

/// A rank's place along the data, tensor and pipeline axes.
struct Coordinates {
    int dp = 0;
    int tp = 0;
    int pp = 0;
    SHARDSCOPE_FIELDS(dp, tp, pp)
    bool operator==(const Coordinates&) const = default;
};

/// The degrees of parallelism of a job. Expert parallelism divides the data-parallel ranks; it adds none.
struct Topology {
    int dp = 1;
    int tp = 1;
    int pp = 1;
    int ep = 1;
    /// Only for formats that have stages.
    std::optional<int> zeroStage;
    /// DeepSpeed's `use_data_before_expert_parallelism`.
    bool dataBeforeExperts = false;
    SHARDSCOPE_FIELDS(dp, tp, pp, ep, zeroStage, dataBeforeExperts)
    bool operator==(const Topology&) const = default;

    int ranks() const { return dp * tp * pp; }
    /// DeepSpeed's order: tensor ranks vary fastest, then data, then pipeline.
    int rankOf(Coordinates at) const { return (at.pp * dp + at.dp) * tp + at.tp; }
    Coordinates coordinatesOf(int rank) const { return {rank / tp % dp, rank % tp, rank / (tp * dp)}; }
    /// Which share of the experts a data-parallel rank holds.
    int expertRankOf(int dpRank) const { return dataBeforeExperts ? dpRank / (dp / ep) : dpRank % ep; }
    /// Its place among the ranks that hold the same experts.
    int expertReplicaOf(int dpRank) const { return dataBeforeExperts ? dpRank % (dp / ep) : dpRank / ep; }
};

} // namespace shardscope
