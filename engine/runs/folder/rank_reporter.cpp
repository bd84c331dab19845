#include "engine/runs/folder/rank_reporter.h"

#include <unistd.h>

namespace shardscope {
namespace {

/// Each write covers all of the last one, within one disk sector.
constexpr std::size_t heartbeatBytes = 512;

} // namespace

std::optional<Heartbeat> readHeartbeat(const fs::path& file) {
    // A read that meets a write may see parts of both.
    for (int tries = 0; tries < 3 && fs::exists(file); ++tries) {
        try {
            return fromJson<Heartbeat>(readJson(file, 4096));
        } catch (const Error&) {
            std::this_thread::yield();
        }
    }
    return std::nullopt;
}

RankReporter::RankReporter(const RunFolder& run, int attempt, int rank)
    : m_run(run), m_attempt(attempt), m_supervisor(run.supervisor(attempt)),
      m_events(FileHandle::openToWrite(run.eventFile(attempt, rank))), m_eventBytes(m_events.stamp().size),
      m_heartbeatFile(FileHandle::openToWrite(run.heartbeatFile(attempt, rank))),
      m_heartbeat{.process = currentProcess()} {
    writeHeartbeat();
    m_heart = repeatEvery(std::chrono::seconds(1), [this] { beat(); });
}

template <class Change>
void RankReporter::update(Change change) {
    const std::lock_guard lock(m_mutex);
    change();
    ++m_heartbeat.progress;
    writeHeartbeat();
}

void RankReporter::record(EventBody body) {
    const auto* end = std::get_if<EndEvent>(&body);
    const bool endsWell = end != nullptr && end->state != RunState::Failed;
    const std::string line = formatEvent({m_attempt, secondsSinceEpoch(), std::move(body)});
    update([&] {
        m_events.writeAt(m_eventBytes, line);
        m_eventBytes += std::ssize(line);
        if (endsWell)
            m_heartbeat.phase = "end";
    });
}

void RankReporter::enter(std::string_view phase, Index step) {
    update([&] {
        m_heartbeat.phase = phase;
        m_heartbeat.step = step;
    });
}

void RankReporter::beginCollective(std::string_view name) {
    update([&] {
        m_heartbeat.collective = name;
        ++m_heartbeat.collectives;
        m_heartbeat.inCollective = true;
    });
}

void RankReporter::endCollective() {
    update([&] { m_heartbeat.inCollective = false; });
}

void RankReporter::writeHeartbeat() {
    std::string text = toText(toJson(m_heartbeat));
    text.resize(std::max(text.size(), heartbeatBytes - 1), ' ');
    m_heartbeatFile.writeAt(0, text + '\n');
}

void RankReporter::beat() try {
    std::unique_lock lock(m_mutex);
    ++m_heartbeat.beats;
    writeHeartbeat();
    if (m_supervisor && livenessOf(*m_supervisor) == Liveness::Gone) {
        m_supervisor.reset();
        m_run.request(m_attempt, RunRequest::Stop);
    }
    // NFS sends a file's writes to the server when any descriptor of it is closed; a local disk does nothing.
    lock.unlock();
    ::close(::dup(m_heartbeatFile.descriptor()));
    ::close(::dup(m_events.descriptor()));
} catch (const Error&) {
    return; // The training thread meets the same fault, and reports it.
}

} // namespace shardscope
