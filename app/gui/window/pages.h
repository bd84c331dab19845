#pragma once

#include "views/common/page.h"

namespace shardscope {

/// In the order of their tabs. The window takes them over.
std::vector<Page*> makePages(Workspace& workspace);

} // namespace shardscope
