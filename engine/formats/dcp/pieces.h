#pragma once

// PyTorch's HuggingFaceStorageWriter saves each rank's pieces of the tensors as safetensors files. A file's metadata
// gives the offsets of its pieces, and nothing gives the full shapes.

#include "engine/formats/common/format.h"

namespace shardscope::dcp {

bool recognisesPieces(const Listing& listing);
void readPieces(LayoutBuilder& builder);
void writePieces(TargetBuilder& builder);

} // namespace shardscope::dcp
