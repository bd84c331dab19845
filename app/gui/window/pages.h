#pragma once

#include "views/common/page.h"

namespace shardscope {

/// Returns the pages in the order of their tabs. The window takes ownership.
std::vector<Page*> makePages(Workspace& workspace);

} // namespace shardscope
