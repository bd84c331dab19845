#pragma once

// The entries of `.metadata`, each with the torch.save archives that hold it.

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/dcp/dcp.h"

namespace shardscope::dcp {

struct Chunk {
    Box box;
    FileId file = 0;
    Range bytes;
    /// None unless its file is intact. The records of its tensors count from `firstRecord`.
    py::Value root;
    std::int32_t firstRecord = 0;
};

struct Entry {
    std::string key;
    Path path;
    /// Empty for a pickled value, which has one chunk.
    std::optional<DType> dtype;
    Shape shape;
    std::vector<Chunk> chunks;
    /// Of a tensor that Megatron stored flattened.
    std::optional<Shape> originalShape;

    /// Of a pickled value, or a tensor in one chunk.
    py::Value value() const { return chunks.size() == 1 ? chunks.front().root : py::Value(); }
};

/// Also sets the number of ranks, and reports data files that the metadata does not know. `folder` is empty, or names
/// one within the listing's and ends with a slash.
std::vector<Entry> readEntries(LayoutBuilder& builder, const std::string& folder);

/// Of the chunk, or of the part of it that an index into its leading axes selects.
Placement placementOf(const LayoutBuilder& builder, const Chunk& chunk, const Shape& leading = {});

void readMegatron(LayoutBuilder& builder, const std::vector<Entry>& entries);

} // namespace shardscope::dcp
