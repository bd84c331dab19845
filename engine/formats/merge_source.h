#pragma once

// What `merge` writes depends on more than its options: an adapter without its base model can only be exported alone.

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

struct MergeSource {
    std::shared_ptr<const Layout> layout;
    MergeRequest request;
};

/// Dequantizes the source for `--dtype`, and prepares the export of an adapter to a folder.
MergeSource fitForMerge(std::shared_ptr<const Layout> source, MergeRequest request, bool writesFolder);

} // namespace shardscope
