#pragma once

// In ONNX Runtime's .ort.pt files, every rank holds all weights, and the moments of its own range of them.

#include "engine/formats/common/format.h"

namespace shardscope::ort {

inline constexpr std::string_view extension = ".ort.pt";
inline constexpr std::string_view halfSuffix = "_fp16";
inline constexpr std::string_view updateCountPrefix = "Update_Count_";
/// LAMB has one counter for all weights. Both kinds of counter hold the completed updates plus one.
inline constexpr std::string_view stepKey = "Step";
inline constexpr std::pair<std::string_view, std::string_view> momentPrefixes[] = {{role::expAvg, "Moment_1_"},
                                                                                   {role::expAvgSq, "Moment_2_"}};

struct Details : FormatDetails {
    std::string prefix = "ORT_checkpoint";
    bool isLamb = false;
};

/// One rank's name has the highest rank in it, and not the number of ranks.
std::string fileName(const std::string& prefix, int rank, int ranks);

/// The elements of a weight that one rank owns.
struct Share {
    int rank = 0;
    Range range;
};
/// Deals trainable weights of these sizes out to the ranks, and returns each weight's shares.
std::map<std::string, std::vector<Share>> partition(const std::map<std::string, Index>& sizes, int ranks);

bool recognises(const Listing& listing);
void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

} // namespace shardscope::ort
