#pragma once

// Planning turns a request into a plan. Nothing here reads a tensor's values or writes a file.

#include "engine/conversion/plan.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

/// These ask the format's writer for a target, and account for all of the source. A layout that cannot hold the source
/// is refused with the reason.
Target proposeReshape(const Layout& source, const ReshapeRequest& request);
Target proposeMerge(const Layout& source, const MergeRequest& request);

/// Refuses a damaged source, unless the conversion needs nothing of what is damaged.
std::shared_ptr<const Plan> planConversion(const Conversion& conversion, std::shared_ptr<const Layout> source);

/// Names the format that a reshape writes, if the request itself shows it.
std::string outputFormatOf(const Conversion& conversion, const Layout& source);

std::vector<WritableFormat> writableFormats();

} // namespace shardscope
