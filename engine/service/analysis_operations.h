#pragma once

#include "engine/messages/analysis.h"
#include "engine/messages/health.h"
#include "engine/messages/tensor.h"
#include "engine/service/context.h"

namespace shardscope {

VerifyReply handle(const VerifyRequest& request, Context& context);
LatestReply handle(const LatestRequest& request, Context& context);
DiffReply handle(const DiffRequest& request, Context& context);
StatisticsReply handle(const StatisticsRequest& request, Context& context);
ValuesReply handle(const ValuesRequest& request, Context& context);
RepairReply handle(const RepairRequest& request, Context& context);
DoctorReply handle(const DoctorRequest& request, Context& context);

TileReply handle(const TileRequest& request, Context& context);
PickReply handle(const PickRequest& request, Context& context);
SearchReply handle(const SearchRequest& request, Context& context);
HealthReply handle(const HealthRequest& request, Context& context);
WorstElementReply handle(const WorstElementRequest& request, Context& context);
DistributionsReply handle(const DistributionsRequest& request, Context& context);

} // namespace shardscope
