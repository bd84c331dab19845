#include "app/gui/pages.h"

namespace shardscope {

std::vector<Page*> makePages([[maybe_unused]] Workspace& workspace) {
    // The start page and the File menu ask for the page named "new_run".
    return {};
}

} // namespace shardscope
