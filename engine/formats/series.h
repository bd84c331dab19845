#pragma once

// Names decide here which checkpoints of a folder form a series, and which of them is the latest. `findLatest` opens
// the checkpoints too.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Gives the last number in the name, which is usually the step.
std::optional<Index> numberInName(std::string_view name);

/// Tells whether the number in the name is a step. Names such as "dp2" and "dp4" also differ only in their numbers.
bool countsSteps(const std::string& name);

/// Names of one series differ only in their numbers.
bool areOfOneSeries(const std::string& a, const std::string& b);

/// Lists the names of the series that a checkpoint belongs to, oldest first. The checkpoint need not exist.
std::vector<std::string> seriesOf(const Location& checkpoint);

/// Gives the folder that a save folder's marker names as its latest, if it has a marker.
std::optional<std::string> markedTagOf(const Listing& saves);

/// DeepSpeed and our trainer give a step this tag.
std::string tagOfStep(Index step);
/// Gives the tags of that form in a save folder, by their steps.
std::map<Index, std::string> tagsByStep(const Location& saves);

} // namespace shardscope
