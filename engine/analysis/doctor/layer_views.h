#pragma once

// These functions look into one layer of a checkpoint, and read nothing else.

#include "engine/analysis/doctor/doctor.h"
#include "engine/messages/health.h"

namespace shardscope {

WorstElementReply findWorstElement(const WorstElementRequest& request, const OpenFunction& open, Task& task);
DistributionsReply measureDistributions(const DistributionsRequest& request, const OpenFunction& open, Task& task);

} // namespace shardscope
