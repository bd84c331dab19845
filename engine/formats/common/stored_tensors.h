#pragma once

// This lists tensors as a file stores them, whether or not a reader has made anything of them.

#include "engine/layout/layout.h"

namespace shardscope {

/// What a stored tensor is for, as far as its keys and type tell. Later values cost more to drop.
enum class Purpose : std::uint8_t { Counter, Bookkeeping, RandomState, OptimizerState, Weights };

struct StoredTensor {
    /// This joins the keys that lead to the tensor with dots.
    std::string key;
    Purpose purpose = Purpose::Weights;
    std::shared_ptr<const py::Storage> storage;
};

/// Lists every tensor in a pickled value, also those inside objects. `key` is the value's own.
std::vector<StoredTensor> storedTensorsIn(const py::Value& value, const std::string& key = {});

struct StoredFile {
    std::vector<StoredTensor> tensors;
    /// A merged file is one that `merge` wrote.
    bool isMerged = false;
};

/// Returns nothing unless the file is one complete safetensors or torch.save file.
std::optional<StoredFile> readStoredFile(const Location& path);

} // namespace shardscope
