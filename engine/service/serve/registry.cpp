#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/run_operations.h"
#include "engine/service/serve/jobs.h"
#include "engine/service/serve/map_operations.h"
#include "engine/service/serve/server.h"

namespace shardscope {

Operations servedOperations() {
    Operations operations;
    addOperation<InspectRequest>(operations);
    addOperation<FormatsRequest>(operations);
    addOperation<RuleTemplateRequest>(operations);

    addOperation<VerifyRequest>(operations);
    addOperation<LatestRequest>(operations);
    addOperation<DiffRequest>(operations);
    addOperation<DoctorRequest>(operations);
    addOperation<StatisticsRequest>(operations);
    addOperation<ValuesRequest>(operations);
    addOperation<TileRequest>(operations);
    addOperation<PickRequest>(operations);
    addOperation<SearchRequest>(operations);

    addOperation<DryRunRequest>(operations);
    addOperation<StartJobRequest>(operations);
    addOperation<JobsRequest>(operations);

    addOperation<IdentifyRequest>(operations);
    addOperation<ListFolderRequest>(operations);
    addOperation<CatalogRequest>(operations);
    addOperation<ShardRowsRequest>(operations);
    addOperation<ShardMapRequest>(operations);
    addOperation<PieceAtRequest>(operations);
    addOperation<TensorPiecesRequest>(operations);
    addOperation<RanksRequest>(operations);
    addOperation<RankContentsRequest>(operations);
    addOperation<MeasuresRequest>(operations);
    addOperation<PlanFlowRequest>(operations);

    addOperation<PlanRunRequest>(operations);
    addOperation<StartRunRequest>(operations);
    addOperation<RunStatusRequest>(operations);
    addOperation<SteerRunRequest>(operations);
    addOperation<RunReportRequest>(operations);
    addOperation<CompressionRequest>(operations);
    addOperation<RunPresetsRequest>(operations);
    addOperation<ConfigFileRequest>(operations);
    return operations;
}

} // namespace shardscope
