#pragma once

#include "engine/storage/shared_store.h"

#include <thread>

namespace shardscope {

/// A hidden folder beside a destination, where the output is built so that a half-written one never looks whole.
/// Each writer has its own, and they take turns to publish by renaming, so no lock has to hold across machines.
class Staging : public SharedOutput {
public:
    /// Clears up after writers that were killed.
    explicit Staging(const fs::path& destination);
    /// Removes whatever was not published.
    ~Staging() override;
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;

    /// The writer creates this file or folder, which does not exist yet.
    fs::path output() const { return m_own / "output"; }
    Location location() const override { return output(); }
    void commit(const ReplacementRule& replace, bool sync) override;

    Location scratch() const override { return m_own / "scratch"; }
    Json share(const std::vector<SharedFile>& files) override;
    void adopt(const std::vector<Json>& receipts) override;

    /// Returns the folder that holds the folders of all who write to a resolved destination.
    static fs::path folderOf(const fs::path& destination);
    /// Tells whether the path lies in any staging folder.
    static bool contains(const fs::path& path);

private:
    void removeAbandoned() const;
    void takeTurn() const;
    bool settleAbandonedTurn() const;
    void endTurn() const;
    void removeOwn();

    fs::path m_destination;
    fs::path m_own;
    /// This writer's output lies here during its turn to publish.
    fs::path m_turn;
    std::vector<SharedFile> m_shared;
    /// Shows writers on other hosts that this one is alive.
    std::jthread m_heartbeat;
};

// This renames a local output into the place of an older one, among files and steps that are not ours to touch.

/// Moves `work`/output to the destination, and what it replaces into `work`. The caller keeps other writers away.
void replaceWithOutput(const fs::path& work, const fs::path& destination, const ReplacementRule& rule, bool sync);

/// After replaceWithOutput() was cut short, this completes it if any of the output is in place, and otherwise undoes
/// it. It overwrites nothing, and may be cut short itself.
void settleReplacement(const fs::path& work, const fs::path& destination);

/// An empty folder is no obstacle, because people make one first.
bool isOccupied(const fs::path& path);

} // namespace shardscope
