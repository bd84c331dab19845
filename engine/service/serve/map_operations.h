#pragma once

#include "engine/messages/maps.h"
#include "engine/service/context.h"

namespace shardscope {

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

} // namespace shardscope
