#pragma once

#include "views/common/workspace.h"

#include <QMenu>

namespace shardscope {

/// Offers the edits of the tensor with this number in the catalog, or else of all whose names start with `name`. The
/// menu deletes itself when it closes.
QMenu* makeEditMenu(Workspace& workspace, const std::string& name, std::optional<int> tensor, QWidget* parent);

} // namespace shardscope
