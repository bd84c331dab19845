#pragma once

// Reading checkpoints of every format. Link Shardscope::engine.
//
//     const Layout layout = openCheckpoint(path);
//     requireWhole(layout);
//     SourceFiles files(layout);
//     const Tensor& tensor = layout.tensors.at(0);
//     TensorReader(files).read({tensor, *tensor.bestWeights()}, Range{0, count}, floats);
//
// The interface is openCheckpoint, listCheckpoints, requireWhole, SourceFiles, TensorReader, Error, and the names,
// shapes, roles, step and findings of a Layout. How a Layout records where the bytes lie may change.

#include "engine/formats/open.h"
#include "engine/layout/tensor_reader.h"
