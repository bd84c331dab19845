#pragma once

// These pages start and watch training runs.

#include "views/common/page.h"

namespace shardscope {

Page* makeRunPage(Workspace& workspace);
Page* makeCompressionPage(Workspace& workspace);
Page* makeNewRunPage(Workspace& workspace);
Page* makeNewScriptPage(Workspace& workspace);
/// Makes the switch at the top of those two pages, which leads from one to the other.
QLayout* makeKindOfRun(Workspace& workspace, bool isCommand);

} // namespace shardscope
