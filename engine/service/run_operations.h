#pragma once

#include "engine/messages/health.h"
#include "engine/service/context.h"

namespace shardscope {

RunPlan handle(const PlanRunRequest& request, Context& context);
RunStatus handle(const StartRunRequest& request, Context& context);
RunStatus handle(const RunStatusRequest& request, Context& context);
RunStatus handle(const SteerRunRequest& request, Context& context);
JoinRunReply handle(const JoinRunRequest& request, Context& context);
RunLayersReply handle(const RunLayersRequest& request, Context& context);
RunLogReply handle(const RunLogRequest& request, Context& context);
RunsReply handle(const RunsRequest& request, Context& context);
TimelineReply handle(const TimelineRequest& request, Context& context);
RunReport handle(const RunReportRequest& request, Context& context);
CompressionReport handle(const CompressionRequest& request, Context& context);
RunPresetsReply handle(const RunPresetsRequest& request, Context& context);
ConfigText handle(const ConfigFileRequest& request, Context& context);

} // namespace shardscope
