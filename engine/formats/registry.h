#pragma once

// What finding a checkpoint on disk needs to know about the formats, beside formats().

#include "engine/formats/common/format.h"

namespace shardscope {

/// A file in a save folder that says which of its folders is the latest.
struct TagMarker {
    std::string_view file;
    std::string (*folderOf)(std::string_view content);
};
const std::vector<TagMarker>& tagMarkers();

/// For a path deep inside a checkpoint's folder, that folder; otherwise the path itself.
fs::path enclosingCheckpoint(const fs::path& path);

/// Whether our own trainer saved this tag folder.
bool isSaveOfOurs(const Listing& listing);

/// Whether a lone file of this name is likely a checkpoint.
bool isCheckpointFileName(std::string_view name);

/// Names a format that is known but not read; empty for anything else.
std::string describeForeign(const Listing& listing);

} // namespace shardscope
