#pragma once

// Processes on several machines can write one output in these stores. One of them begins and commits it.

#include "engine/storage/store.h"

namespace shardscope {

struct SharedFile {
    Location location;
    Index size = 0;
    /// More than one process writes to it.
    bool isCut = false;
};

class SharedOutput : public Output {
public:
    /// The processes exchange notes in this folder, which is never published.
    virtual Location scratch() const = 0;
    /// Prepares all files of the output, and returns the ticket with which the other processes join.
    virtual Json share(const std::vector<SharedFile>& files) = 0;
    /// Takes over what the other processes have written, or fails if that is not there.
    virtual void adopt(const std::vector<Json>& receipts) = 0;
};

/// One process's part in an output that another has begun.
class OutputShare {
public:
    virtual ~OutputShare() = default;
    virtual Location location() const = 0;
    /// Waits until all that was written has arrived.
    virtual Json receipt() = 0;
};

class SharedStore : public Store {
public:
    std::unique_ptr<Output> beginOutput(const Location& destination, const OutputOptions& options) final {
        return beginSharedOutput(destination, options);
    }
    virtual std::unique_ptr<SharedOutput> beginSharedOutput(const Location& destination,
                                                            const OutputOptions& options) = 0;
    virtual std::unique_ptr<OutputShare> joinOutput(const Json& ticket, const OutputOptions& options) = 0;
    /// Processes may divide a file only at multiples of this. `isRewritten` says that some bytes are written twice.
    virtual Index cutUnitOf(Index size, bool isRewritten) const = 0;

    /// Other machines see a change to a small note at once. It must have been posted before it is collected.
    virtual void post(const Location& note, std::string_view text) = 0;
    virtual std::string collect(const Location& note) const = 0;
};

/// The location is a local path or an object's URL.
inline SharedStore& sharedStoreOf(const Location& location) {
    return dynamic_cast<SharedStore&>(location.store());
}

} // namespace shardscope
