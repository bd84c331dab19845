#pragma once

#include "engine/messages/checkpoint.h"
#include "engine/service/context.h"

namespace shardscope {

class Plan;
struct Tensor;

TensorInfo infoOf(const Tensor& tensor);

InspectReply handle(const InspectRequest& request, Context& context);
ConversionReply handle(const MergeRequest& request, Context& context);
ConversionReply handle(const ReshapeRequest& request, Context& context);
RuleTemplateReply handle(const RuleTemplateRequest& request, Context& context);

/// The plan that handle() runs, for previews.
std::shared_ptr<const Plan> planOf(const MergeRequest& request, Context& context);
std::shared_ptr<const Plan> planOf(const ReshapeRequest& request, Context& context);

} // namespace shardscope
