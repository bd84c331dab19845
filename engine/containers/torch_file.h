#pragma once

// This reads what torch.save wrote, in the zip form or the older one.

#include "engine/containers/byte_source.h"
#include "engine/containers/python_value.h"
#include "engine/containers/record.h"

#include <deque>

namespace shardscope {

struct TorchFile {
    py::Value root;
    /// Storages index these records, whose offsets are in the file. An empty storage has none.
    std::vector<Record> records;
};

/// Remembers the last few pickles, so that the identical ones of many ranks are parsed once. A root from here tells the
/// records of its tensors and the values of its scalars, but a storage's `file` may be another file's.
struct PickleCache {
    struct Entry {
        std::string pickle;
        /// This lists the archive's entries and their sizes.
        std::string contents;
        py::Value root;
    };
    std::deque<Entry> entries;
};

bool startsTorchFile(std::string_view firstBytes);
/// Reads the pickle and the headers. Errors say what is wrong, and leave naming the file to the caller.
TorchFile readTorchFile(const ByteSource& source, PickleCache* cache = nullptr);

} // namespace shardscope
