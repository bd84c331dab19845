#pragma once

#include "engine/messages/jobs.h"
#include "views/common/backend.h"
#include "views/common/widgets.h"

#include <list>

namespace shardscope {

/// The backend's merges and reshapes, kept up to date while any is running.
class JobList : public QObject {
    Q_OBJECT
public:
    explicit JobList(Backend& backend);

    /// The newest comes first.
    const std::vector<JobStatus>& jobs() const { return m_jobs; }
    const JobStatus* find(const std::string& id) const;
    Index runningCount() const;

    void start(const Conversion& conversion, std::function<void(const std::string& id)> onStarted,
               Backend::OnError onError);
    void cancel(const std::string& id) { command({.cancel = id}); }
    void forget(const std::string& id) { command({.forget = id}); }

signals:
    void changed();

private:
    void command(const JobsRequest& request);
    void poll();

    Backend& m_backend;
    std::vector<JobStatus> m_jobs;
    Delay m_timer{200, [this] { poll(); }};
    Pending m_poll;
    /// A later command must not cancel an earlier one.
    std::list<Pending> m_commands;
};

} // namespace shardscope
