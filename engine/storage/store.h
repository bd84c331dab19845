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
    /// Says, before anything is written, that these bytes will be written a second time.
    virtual void expectRewrite(Index /*offset*/, Index /*bytes*/) {}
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

struct OutputOptions {
    /// A store that cannot rename lets the files of a higher precedence appear later, and go earlier.
    std::function<int(std::string_view name)> precedenceOf;
    /// This bounds the bytes that are on their way to a distant store.
    Index memory = 64 << 20;
};

/// A store overrides what it can do, and the rest refuses.
class Store {
public:
    virtual ~Store() = default;

    /// It stands before a key in messages, as in "memory://".
    virtual std::string prefix() const = 0;
    virtual bool isDistant() const { return false; }
    /// A distant store remembers what it has listed, until this is called.
    virtual void forget() const {}

    virtual EntryKind kindOf(const Location& location) const;
    virtual std::vector<FolderEntry> list(const Location& folder) const;
    virtual FileStamp stampOf(const Location& location) const;
    virtual std::unique_ptr<Input> open(const Location& file) const;
    /// Refuses a location that is missing, or that lies in an unfinished output.
    virtual void requireSource(const Location& location) const;

    // A store without links has one spelling for each place.
    virtual Location resolve(const Location& location) const { return location; }
    virtual Location followLink(const Location& resolved) const { return resolved; }

    /// Lists what stands in the way of writing so many bytes to a resolved destination.
    virtual std::vector<Finding> obstaclesAt(const Location& destination, Index bytes, bool replace) const;
    virtual std::unique_ptr<Output> beginOutput(const Location& destination, const OutputOptions& options);
    /// Replaces a file of an output by one of its final size.
    virtual std::unique_ptr<OutputStream> create(const Location& file, Index size);
    /// Opens a file of this size for one of several processes that write it.
    virtual std::unique_ptr<OutputStream> reopen(const Location& file, Index size) { return create(file, size); }
};

/// Every store names an occupied destination with this finding.
Finding existingDestination(const Location& destination);

/// Its keys are the paths of this machine's file systems.
Store& localStore();
/// Its keys are a bucket, a slash and an object's key. It connects at its first request.
const std::shared_ptr<Store>& objectStore();

} // namespace shardscope
