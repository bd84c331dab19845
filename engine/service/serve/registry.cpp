#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/edit_operations.h"
#include "engine/service/run_operations.h"
#include "engine/service/serve/server.h"
#include "engine/storage/store.h"

namespace shardscope {
namespace {

/// Serves each request under its `operation`, through its `handle` function.
template <class... Requests>
Operations operationsOf() {
    return {{std::string(Requests::operation), [](const Json& body, Context& context) {
                 objectStore()->forget();
                 return toJson(handle(fromJson<Requests>(body), context));
             }}...};
}

} // namespace

Operations servedOperations() {
    return operationsOf<
        InspectRequest, FormatsRequest, RuleTemplateRequest, VerifyRequest, LatestRequest, DiffRequest, DoctorRequest,
        RepairRequest, StatisticsRequest, ValuesRequest, TileRequest, PickRequest, SearchRequest, DryRunRequest,
        StartJobRequest, JobsRequest, IdentifyRequest, ListFolderRequest, CatalogRequest, ShardRowsRequest,
        ShardMapRequest, PieceAtRequest, TensorPiecesRequest, RanksRequest, RankContentsRequest, MeasuresRequest,
        PlanFlowRequest, PlanRunRequest, StartRunRequest, RunStatusRequest, SteerRunRequest, RunReportRequest,
        CompressionRequest, RunPresetsRequest, ConfigFileRequest, MergeRequest, ReshapeRequest, AverageRequest,
        ParseEditsRequest, ReadRequest, CheckWeightsRequest, JoinRunRequest, RunLayersRequest, RunLogRequest,
        RunsRequest, HealthRequest, TimelineRequest, WorstElementRequest, DistributionsRequest>();
}

} // namespace shardscope
