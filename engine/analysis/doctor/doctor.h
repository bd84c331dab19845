#pragma once

#include "engine/analysis/doctor/layers.h"
#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// A layer's change between two checkpoints is sudden from this score on.
constexpr double suddenScore = 10;
constexpr std::string_view suddenChangeCode = "sudden_change";

using OpenFunction = std::function<std::shared_ptr<const Layout>(const CheckpointRef&)>;

/// Examines the checkpoints in order of their steps, and holds two at a time.
DoctorReply consultDoctor(const DoctorRequest& request, const OpenFunction& open, Task& task);

/// Turns the fixes of a checkpoint's findings into edits, and examines what they would leave.
RepairReply planRepair(const RepairRequest& request, const OpenFunction& open, Task& task);

/// Gives each finding that has a safe fix those edits.
void proposeFixes(std::vector<Finding>& findings, const Layout& layout, const Examination& examination);

// docs/checking.md lists the doctor's rules with their thresholds.

/// Applies all rules for one checkpoint, and proposes fixes.
std::vector<Finding> diagnose(const Layout& layout, const Examination& examination, const std::vector<Layer>& layers,
                              Task& task);

/// Judges each tensor by its own values.
std::vector<Finding> diagnoseValues(const Layout& layout, const Examination& examination);

/// Judges what shows only across tensors, and in the state that is no tensor.
std::vector<Finding> diagnoseTraining(const Layout& layout, const Examination& examination,
                                      const std::vector<Layer>& layers);

/// Returns the number of updates that the optimizer has made, if the checkpoint tells.
std::optional<Index> updatesOf(const Layout& layout);

/// Returns a finding if the scale has collapsed. `floor` is the least that the scaler allows.
std::optional<Finding> judgeLossScale(double scale, double floor, bool dynamic);

} // namespace shardscope
