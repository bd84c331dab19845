#pragma once

// Writers list where they have put each chunk in a `.metadata` file.

#include "engine/formats/dcp/dcp.h"

namespace shardscope::dcp {

struct StoredChunk {
    Box box;
    /// The file's name is relative to the metadata's folder.
    std::string file;
    Range bytes;
};

/// What one `.metadata` file lists.
struct Listed {
    py::Items descriptions;
    py::Items paths;
    py::Items places;
};

/// A pickled value has no type, and one chunk.
void describeIn(Listed& contents, const Path& path, std::optional<DType> dtype, const Shape& shape,
                const std::vector<StoredChunk>& chunks);
/// Gives the file's bytes. `own` is what only one rank lists.
std::string metadataOf(const Listed& shared, const Listed& own = {});

} // namespace shardscope::dcp
