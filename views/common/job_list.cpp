#include "views/common/job_list.h"

namespace shardscope {

JobList::JobList(Backend& backend) : m_backend(backend) {
    connect(&backend, &Backend::connected, this, &JobList::poll);
    poll();
}

const JobStatus* JobList::find(const std::string& id) const {
    const auto found = std::ranges::find(m_jobs, id, &JobStatus::id);
    return found == m_jobs.end() ? nullptr : &*found;
}

Index JobList::runningCount() const {
    return std::ranges::count(m_jobs, JobState::Running, &JobStatus::state);
}

void JobList::start(const Conversion& conversion, std::function<void(const std::string&)> onStarted,
                    Backend::OnError onError) {
    m_commands.push_back(m_backend.send(
        StartJobRequest{conversion},
        [this, onStarted = std::move(onStarted)](const JobStatus& job) {
            if (!find(job.id))
                m_jobs.insert(m_jobs.begin(), job);
            onStarted(job.id);
            emit changed();
            poll();
        },
        std::move(onError)));
}

void JobList::command(const JobsRequest& request) {
    m_commands.push_back(m_backend.send(request, [this](const JobsReply&) { poll(); }));
}

void JobList::poll() {
    m_commands.remove_if([](const Pending& command) { return !command.active(); });
    m_poll = m_backend.send(
        JobsRequest{},
        [this](JobsReply reply) {
            m_jobs = std::move(reply.jobs);
            if (runningCount() > 0)
                m_timer.start();
            emit changed();
        },
        // Without a home folder there are no jobs, and starting one says why.
        [](const QString&) {});
}

} // namespace shardscope
