#pragma once

#include "engine/analysis/doctor/doctor.h"
#include "engine/messages/health.h"

namespace shardscope {

/// Joins what a run has recorded of its layers with what the doctor finds in its checkpoints.
HealthReply reportOnHealth(const HealthRequest& request, const OpenFunction& open, Task& task);

TimelineReply reportOnTimeline(const TimelineRequest& request, Task& task);

/// What the doctor has found in one checkpoint of a series, and how its layers differ from those of the one before.
struct ExaminedCheckpoint {
    RunCheckpoint checkpoint;
    /// This is null if the checkpoint has not been examined.
    std::shared_ptr<const CheckpointHealth> health;
    std::shared_ptr<const std::vector<LayerChange>> changes;
};

/// A process remembers what it has examined. Without `all`, it reads the other checkpoints only if they are small.
std::vector<ExaminedCheckpoint> examineSeries(const std::vector<RunCheckpoint>& checkpoints, bool all,
                                              const OpenFunction& open, Task& task);

} // namespace shardscope
