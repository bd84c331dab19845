#pragma once

// Muon orthogonalises full matrices. So at ZeRO-1 and 2 a rank keeps the full momentum of every matrix that its
// partition touches, where other state is as long as the partition.

#include "engine/containers/python_value.h"

namespace shardscope::deepspeed {

inline bool isMuonMomentum(const py::Value& hyperparameters, std::string_view role) {
    return role == "momentum_buffer" && hyperparameters["use_muon"].truth();
}

/// Returns the part of a flat group that the matrices in `partition` take up. `starts` has each start, and the end.
inline Range fullMatricesIn(const std::vector<Index>& starts, Range partition) {
    const Range held = intersect(partition, Range{0, starts.back()});
    if (held.empty())
        return {partition.begin, partition.begin};
    return {*std::prev(std::ranges::upper_bound(starts, held.begin)), *std::ranges::lower_bound(starts, held.end)};
}

} // namespace shardscope::deepspeed
