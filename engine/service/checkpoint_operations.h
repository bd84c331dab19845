#pragma once

#include "engine/messages/checkpoint.h"
#include "engine/service/context.h"

namespace shardscope {

struct Tensor;

TensorInfo infoOf(const Tensor& tensor);

InspectReply handle(const InspectRequest& request, Context& context);
ConversionReply handle(const MergeRequest& request, Context& context);
ConversionReply handle(const ReshapeRequest& request, Context& context);
FormatsReply handle(const FormatsRequest& request, Context& context);
RuleTemplateReply handle(const RuleTemplateRequest& request, Context& context);

/// Carries out both `merge` and `reshape`.
ConversionReply convert(const Conversion& conversion, Context& context);

} // namespace shardscope
