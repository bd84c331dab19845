#pragma once

#include "engine/support/fields.h"

#include <array>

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

/// The degrees of parallelism of a run. Expert parallelism divides the data-parallel ranks; it adds none.
struct Topology {
    int dp = 1;
    int tp = 1;
    int pp = 1;
    int ep = 1;
    /// Only formats that have stages set this.
    std::optional<int> zeroStage;
    /// DeepSpeed calls this `use_data_before_expert_parallelism`.
    bool dataBeforeExperts = false;
    SHARDSCOPE_FIELDS(dp, tp, pp, ep, zeroStage, dataBeforeExperts)
    bool operator==(const Topology&) const = default;

    int ranks() const { return dp * tp * pp; }
    /// As in DeepSpeed, tensor ranks vary fastest, then data, then pipeline.
    int rankOf(Coordinates at) const { return (at.pp * dp + at.dp) * tp + at.tp; }
    Coordinates coordinatesOf(int rank) const { return {rank / tp % dp, rank % tp, rank / (tp * dp)}; }
    /// Returns the share of the experts that a data-parallel rank holds.
    int expertRankOf(int dpRank) const { return dataBeforeExperts ? dpRank / (dp / ep) : dpRank % ep; }
    /// Returns its place among the ranks that hold the same experts.
    int expertReplicaOf(int dpRank) const { return dataBeforeExperts ? dpRank % (dp / ep) : dpRank / ep; }
};

/// The command line, the window's form and the checks of a request all follow this table.
struct ParallelAxis {
    /// It is the JSON key, and with two dashes the flag.
    std::string_view key;
    std::string_view description;
    int Topology::* degree;

    std::string flag() const { return "--" + std::string(key); }
};
inline constexpr std::array<ParallelAxis, 4> parallelAxes{{{"dp", "Data-parallel size", &Topology::dp},
                                                           {"tp", "Tensor-parallel size", &Topology::tp},
                                                           {"pp", "Pipeline stages", &Topology::pp},
                                                           {"ep", "Expert-parallel size", &Topology::ep}}};

/// Calls `visit` with each axis and the request's degree for it.
template <class Request, class Visit>
void forEachDegree(Request& request, Visit visit) {
    const std::array degrees{&request.dp, &request.tp, &request.pp, &request.ep};
    static_assert(degrees.size() == parallelAxes.size());
    for (std::size_t axis = 0; axis < degrees.size(); ++axis)
        visit(parallelAxes[axis], *degrees[axis]);
}

} // namespace shardscope
