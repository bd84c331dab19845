#pragma once

#include <QString>

namespace shardscope {

/// Explains a title or caption of the window in a sentence, for its tool tip. Returns nothing for plain words.
QString explanationOf(const QString& term);

} // namespace shardscope
