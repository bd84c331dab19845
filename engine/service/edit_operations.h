#pragma once

#include "engine/messages/edit_requests.h"
#include "engine/service/context.h"

namespace shardscope {

CheckpointRef handle(const AverageRequest& request, Context& context);
ParsedEdits handle(const ParseEditsRequest& request, Context& context);

std::vector<Edit> readEdits(const Attachment& list);

} // namespace shardscope
