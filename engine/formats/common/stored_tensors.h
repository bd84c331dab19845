#pragma once

// Tensors as a file stores them, whether or not a reader has made anything of them.

#include "engine/layout/layout.h"

namespace shardscope {

/// What a stored tensor is for, as far as its keys and type tell. In rising order of what its loss would cost.
enum class Purpose : std::uint8_t { Counter, Bookkeeping, RandomState, OptimizerState, Weights };

struct StoredTensor {
    /// The keys that lead to it, joined with dots.
    std::string key;
    Purpose purpose = Purpose::Weights;
    std::shared_ptr<const py::Storage> storage;
};

/// Every tensor in a pickled value, also those inside objects. `key` is the value's own.
std::vector<StoredTensor> storedTensorsIn(const py::Value& value, const std::string& key = {});

struct StoredFile {
    std::vector<StoredTensor> tensors;
    /// `merge` wrote it.
    bool isMerged = false;
};

/// Empty unless the file is one whole safetensors or torch.save file.
std::optional<StoredFile> readStoredFile(const Location& path);

} // namespace shardscope
