#include "app/worker/background_saver.h"

namespace shardscope::training {

using namespace std::chrono_literals;

BackgroundSaver::BackgroundSaver(const Engine& engine, fs::path folder, fs::path aside, RankReporter& reporter)
    : m_engine(engine), m_folder(std::move(folder)), m_aside(std::move(aside)), m_reporter(reporter) {
    if (engine.state().world.rank() == 0)
        Snapshot::discardUnpublished(m_folder);
    engine.state().world.barrier();
}

void BackgroundSaver::start() {
    finish();
    m_stopwatch = {};
    m_approved = false;
    m_step = m_engine.counters().steps;
    Snapshot snapshot(m_engine.state(), m_engine.optimizer(), m_engine.counters());
    m_tag = snapshot.tag();
    // If copying fails, the broken promise ends the wait for it, and m_work has the error.
    std::promise<void> promise;
    m_copied = promise.get_future();
    m_work =
        std::async(std::launch::async, [this, taken = std::pair(std::move(snapshot), std::move(promise))]() mutable {
            auto [freedWhenWritten, copied] = std::move(taken);
            freedWhenWritten.copyValues();
            copied.set_value();
            freedWhenWritten.requireFinite(m_engine.state().config);
            Task task([this](const Progress&) { m_progressed = true; });
            freedWhenWritten.write(m_folder, task);
        });
    m_pauseSeconds = m_stopwatch.seconds();
}

void BackgroundSaver::awaitCopy() {
    if (!m_copied.valid())
        return;
    const Stopwatch waited;
    std::exchange(m_copied, {}).wait();
    m_pauseSeconds += waited.seconds();
}

bool BackgroundSaver::writing() {
    if (m_work.valid() && m_work.wait_for(0s) == std::future_status::ready)
        m_work.get();
    return m_work.valid() && !m_tag.empty();
}

void BackgroundSaver::publish() {
    if (!m_approved)
        return;
    const std::string tag = std::exchange(m_tag, {});
    if (tag.empty() || m_engine.state().world.rank() != 0)
        return;
    m_work = std::async(std::launch::async, [this, tag, pause = m_pauseSeconds] {
        Snapshot::publish(m_folder, tag);
        m_reporter.record(CheckpointEvent{m_step, tag, m_stopwatch.seconds(), pause});
        if (const Index keep = m_engine.state().config.keepCheckpoints; keep > 0)
            Snapshot::prune(m_folder, tag, keep);
    });
}

void BackgroundSaver::setAside() {
    const std::string tag = std::exchange(m_tag, {});
    if (m_engine.state().world.rank() != 0)
        return;
    Snapshot::setAside(m_folder, tag, m_aside);
    m_reporter.record(LogEvent{m_step, Severity::Warning,
                               fmt::format("the weights of step {} gave no finite result, so they are in {} and not "
                                           "among the checkpoints",
                                           m_step, (m_aside / tag).string())});
}

void BackgroundSaver::await() {
    if (!m_work.valid())
        return;
    // A slow disk does not count as a stall while it still takes bytes.
    while (m_work.wait_for(200ms) != std::future_status::ready)
        if (m_progressed.exchange(false))
            m_reporter.enter("save", m_engine.counters().steps);
    m_work.get();
}

void BackgroundSaver::finish() {
    const Stopwatch waited;
    await();
    if (m_tag.empty())
        return;
    m_engine.state().world.barrier();
    m_pauseSeconds += waited.seconds();
    m_approved ? publish() : setAside();
    await();
}

} // namespace shardscope::training
