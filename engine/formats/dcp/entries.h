#pragma once

// Each entry of `.metadata` is stored in one or more torch.save archives.

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/dcp/dcp.h"

namespace shardscope::dcp {

struct Chunk {
    Box box;
    FileId file = 0;
    Range bytes;
    /// The root is None unless its file is intact. The records of its tensors count from `firstRecord`.
    py::Value root;
    std::int32_t firstRecord = 0;
    std::int32_t records = 0;
};

struct Entry {
    std::string key;
    Path path;
    /// A pickled value has no type, and one chunk.
    std::optional<DType> dtype;
    Shape shape;
    std::vector<Chunk> chunks;
    /// Ranks that save without collectives each store what they share. These repeat boxes of `chunks`.
    std::vector<Chunk> copies;
    /// Only a tensor that Megatron stored flattened has this.
    std::optional<Shape> originalShape;

    /// Returns a pickled value, or a tensor that is in one chunk.
    py::Value value() const { return chunks.size() == 1 ? chunks.front().root : py::Value(); }
};

/// Also sets the number of ranks, and reports data files that the metadata does not know. `folder` is empty, or names
/// one within the listing's and ends with a slash.
std::vector<Entry> readEntries(LayoutBuilder& builder, const std::string& folder);

/// Places the chunk, or the part of it that an index into its leading axes selects.
Placement placementOf(const LayoutBuilder& builder, const Chunk& chunk, const Shape& leading = {});

/// The first replica has the entry's chunks, and each further one has the next copy of every chunk that has one.
std::vector<Replica> replicasOf(const LayoutBuilder& builder, const Entry& entry);

/// Returns a text for Layout::flavour, such as "torchtitan, flattened optimizer state".
std::string flavourOf(const LayoutBuilder& builder, const std::vector<Entry>& entries, const Details& details);

} // namespace shardscope::dcp
