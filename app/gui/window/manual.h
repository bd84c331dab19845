#pragma once

#include <QWidget>

namespace shardscope {

/// Opens the page of the manual that is about a view. The program holds the manual's text, so this needs no network.
void showManual(QWidget& window, const QString& view);

} // namespace shardscope
