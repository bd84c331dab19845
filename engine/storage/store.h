#pragma once

// Each kind of storage implements Store. Everything else reads through Location, and writes through Output.

#include "engine/storage/location.h"
#include "engine/support/finding.h"

#include <functional>

namespace shardscope {

/// A file of known size that is being written. Threads write different bytes of it, in any order.
class OutputStream {
public:
    virtual ~OutputStream() = default;
    virtual void write(Index offset, std::span<const std::byte> data) = 0;
    /// Hints that these bytes are final, so that they can start on their way to the disk.
    virtual void startFlush(Index /*offset*/, Index /*bytes*/) {}
    virtual void close(bool sync) = 0;
};

/// Says which entries of a destination an output takes the place of. An empty name is the destination itself.
struct Replacement {
    /// The old entries go in this order, and then the new ones come in theirs.
    std::vector<fs::path> withdrawn;
    std::vector<fs::path> installed;
    /// These go without a successor of their name.
    std::vector<fs::path> stale;
    /// Nothing of the old destination stays.
    bool total = true;
    /// The first installed entry holds all of the checkpoint, and any others only name it.
    bool isOneExchange = false;
};

/// Only the formats know which entries make up a checkpoint. `files` are the output's, relative to it.
using ReplacementRule = std::function<Replacement(const Location& destination, const std::vector<fs::path>& files)>;

/// A file or folder that is built out of sight, so that a half-written one never looks whole. Destroying it before
/// commit() removes what was written.
class Output {
public:
    virtual ~Output() = default;
    /// The file or folder is to be created here.
    virtual Location location() const = 0;
    /// Without a rule, a destination that holds anything is refused.
    virtual void commit(const ReplacementRule& replace, bool sync) = 0;
};

class Store {
public:
    virtual ~Store() = default;

    /// It stands before a key in messages, as in "memory://".
    virtual std::string prefix() const = 0;

    virtual EntryKind kindOf(const Location& location) const = 0;
    virtual std::vector<FolderEntry> list(const Location& folder) const = 0;
    virtual FileStamp stampOf(const Location& location) const = 0;
    virtual std::unique_ptr<Input> open(const Location& file) const = 0;
    /// Refuses a location that is missing, or that lies in an unfinished output.
    virtual void requireSource(const Location& location) const = 0;

    // A store without links has one spelling for each place.
    virtual Location resolve(const Location& location) const { return location; }
    virtual Location followLink(const Location& resolved) const { return resolved; }

    /// Lists what stands in the way of writing so many bytes to a resolved destination.
    virtual std::vector<Finding> obstaclesAt(const Location& destination, Index bytes, bool replace) const = 0;
    virtual std::unique_ptr<Output> beginOutput(const Location& destination) = 0;
    /// Replaces the file by one of its final size.
    virtual std::unique_ptr<OutputStream> create(const Location& file, Index size) = 0;
    /// Opens a file from create() again, for one of several processes that write it.
    virtual std::unique_ptr<OutputStream> reopen(const Location& file) = 0;
};

/// Every store names an occupied destination with this finding.
Finding existingDestination(const Location& destination);

/// Its keys are the paths of this machine's file systems.
Store& localStore();

} // namespace shardscope
