#pragma once

// Writers list where they have put each chunk in a `.metadata` file.

#include "engine/formats/dcp/dcp.h"

namespace shardscope::dcp {

struct StoredChunk {
    std::shared_ptr<const Box> box;
    FileId file = 0;
    Range bytes;
};

/// What a `.metadata` file says of one value. A pickled value has no type, and one chunk.
struct Description {
    Path path;
    std::optional<DType> dtype;
    Shape shape;
    std::vector<StoredChunk> chunks;
};
using Listed = std::vector<Description>;

/// Gives the bytes of a `.metadata` file that lies beside the output's files. `own` is what only one rank lists.
std::string metadataOf(const Layout& output, const Listed& shared, const Listed& own = {});

} // namespace shardscope::dcp
