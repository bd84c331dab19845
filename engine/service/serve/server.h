#pragma once

#include "engine/messages/jobs.h"
#include "engine/messages/maps.h"
#include "engine/messages/raw_values.h"
#include "engine/service/context.h"
#include "engine/support/fields.h"
#include "engine/support/file.h"

#include <map>

namespace shardscope {

/// The operations by name. Each takes and returns JSON, and throws Error.
using Operations = std::map<std::string, std::function<Json(const Json&, Context&)>>;

/// Returns all that `shardscope serve` offers.
Operations servedOperations();

/// Answers requests side by side until `input` ends and all are answered, or until nobody reads `output` any more.
void serve(const Operations& operations, int input, int output);

IdentifyReply handle(const IdentifyRequest& request, Context& context);
ListFolderReply handle(const ListFolderRequest& request, Context& context);
CatalogReply handle(const CatalogRequest& request, Context& context);
ShardRowsReply handle(const ShardRowsRequest& request, Context& context);
ShardMapReply handle(const ShardMapRequest& request, Context& context);
PieceAtReply handle(const PieceAtRequest& request, Context& context);
TensorPiecesReply handle(const TensorPiecesRequest& request, Context& context);
RanksReply handle(const RanksRequest& request, Context& context);
RankContentsReply handle(const RankContentsRequest& request, Context& context);
MeasuresReply handle(const MeasuresRequest& request, Context& context);
PlanFlowReply handle(const PlanFlowRequest& request, Context& context);

// A job is a folder under $XDG_STATE_HOME/shardscope/jobs:
//   job.json       what to do
//   process.json   who does it
//   events.jsonl   its progress; the last record says how it ended
//   cancel         asks it to stop
//   output.log     what the process printed

ConversionReply handle(const DryRunRequest& request, Context& context);
JobStatus handle(const StartJobRequest& request, Context& context);
JobsReply handle(const JobsRequest& request, Context& context);

/// Runs in the job's own process, and returns the exit status.
int runJob(const fs::path& folder);

ReadReply handle(const ReadRequest& request, Context& context);
CheckWeightsReply handle(const CheckWeightsRequest& request, Context& context);

} // namespace shardscope
