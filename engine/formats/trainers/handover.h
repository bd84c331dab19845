#pragma once

// DeepSpeed and PyTorch keep the same training state in different forms: the optimizer's groups and hyperparameters,
// the scheduler and the loss scale. A handover gives it the form that the loading run expects.

#include "engine/formats/common/format.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

/// Returns the source as a run that loads `format` needs it, or nothing if it is fit already. The tensors keep their
/// names and values. What the user should know is added to the findings.
std::optional<Layout> handedOver(const Layout& source, std::string_view format, const ReshapeRequest& request);

} // namespace shardscope
