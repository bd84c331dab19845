#pragma once

// This reads what torch.save wrote, in the zip form or the older one.

#include "engine/containers/byte_source.h"
#include "engine/containers/python_value.h"
#include "engine/containers/record.h"
#include "engine/support/task.h"

#include <deque>
#include <future>
#include <semaphore>

namespace shardscope {

struct TorchFile {
    py::Value root;
    /// Storages index these records, whose offsets are in the file. An empty storage has none.
    std::vector<Record> records;
};

/// Remembers the last few pickles, so that the identical ones of many ranks are parsed once. A root from here tells the
/// records of its tensors and the values of its scalars, but a storage's `file` may be another file's.
/// Threads share one.
class PickleCache {
public:
    /// `contents` lists the archive's entries and their sizes.
    py::Value obtain(std::string pickle, std::string contents, const std::function<py::Value(std::string_view)>& parse);

private:
    struct Entry {
        std::string pickle;
        std::string contents;
        std::shared_future<py::Value> root;
    };

    std::mutex m_mutex;
    std::deque<std::shared_ptr<const Entry>> m_entries;
    /// More threads than cores wait for files. Only a few parse at once, as each holds a tree.
    std::counting_semaphore<> m_parsers{workerCount()};
};

bool startsTorchFile(std::string_view firstBytes);
/// Reads the pickle and the headers. Errors say what is wrong, and leave naming the file to the caller.
TorchFile readTorchFile(const ByteSource& source, PickleCache* cache = nullptr);

} // namespace shardscope
