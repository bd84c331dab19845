#pragma once

#include "tests/support/testing.h"

namespace shardscope::testing {

/// `shardscope` on one thread, held between its system calls, so that a fault strikes at a point that the test chooses.
class TracedRun {
public:
    struct Limits {
        std::optional<Index> openFiles;
        std::optional<Index> fileBytes;
        /// As on NFS.
        bool cannotExchangeNames;
    };

    /// Its output goes to `log`.
    TracedRun(const std::vector<std::string>& arguments, fs::path log, Limits limits = {});
    ~TracedRun();
    TracedRun(const TracedRun&) = delete;
    TracedRun& operator=(const TracedRun&) = delete;

    /// Runs until it is about to create, write, sync, rename or remove something. False if it ended instead.
    bool nextChange();
    /// The same, for writes to a file alone.
    bool nextWrite();
    void signal(int number) const;
    /// Lets it run to its end. Both of its streams are in `errors`.
    Outcome finish();

private:
    bool runUntil(const std::function<bool(long call)>& stopsAt);

    fs::path m_log;
    int m_pid = 0;
    std::optional<int> m_status;
};

} // namespace shardscope::testing
