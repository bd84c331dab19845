#include "app/python/script_saver.h"

#include "engine/training/collectives/stopwatch.h"

#include <thread>

namespace shardscope::training {
namespace {

using namespace std::chrono_literals;

/// The file is empty, or says why the rank has failed.
fs::path reportOf(const fs::path& hidden, int rank) {
    return hidden / fmt::format(".rank-{}-done", rank);
}

void awaitOtherRanks(const fs::path& hidden, int ranks, double seconds) {
    const Stopwatch waited;
    for (int rank = 1; rank < ranks; ++rank) {
        for (; !fs::exists(reportOf(hidden, rank)); std::this_thread::sleep_for(10ms))
            if (waited.seconds() > seconds)
                fail("the checkpoint was not saved, because rank {} did not finish its files in {}", rank,
                     hidden.string());
        if (const std::string error = readFile(reportOf(hidden, rank)); !error.empty())
            fail("rank {}: {}", rank, error);
    }
}

} // namespace

void ScriptSaver::start(const Engine& engine, const fs::path& folder, const ScriptState& script,
                        std::function<void()> onWhole) {
    await();
    const ModelState& state = engine.state();
    Snapshot snapshot(state, engine.optimizer(), engine.counters(), script);
    if (state.world.rank() == 0)
        Snapshot::discardUnpublished(folder);
    state.world.barrier();
    // If copying fails, the broken promise ends the wait for it, and m_work has the error.
    std::promise<void> promise;
    m_copied = promise.get_future();
    m_work = std::async(std::launch::async, [&state, folder, updatesLatest = script.updatesLatest,
                                             onWhole = std::move(onWhole),
                                             taken = std::pair(std::move(snapshot), std::move(promise))]() mutable {
        auto [freedWhenWritten, copied] = std::move(taken);
        const Stopwatch writing;
        const fs::path hidden = Snapshot::hiddenFolder(folder, freedWhenWritten.tag());
        const fs::path report = reportOf(hidden, state.world.rank());
        fs::create_directories(hidden);
        try {
            freedWhenWritten.copyValues();
            copied.set_value();
            freedWhenWritten.requireFinite(state.config);
            Task task;
            freedWhenWritten.write(folder, task);
        } catch (const std::exception& error) {
            replaceFile(report, error.what());
            throw;
        }
        if (state.world.rank() > 0)
            return replaceFile(report, "");
        awaitOtherRanks(hidden, state.world.size(), state.config.timeoutSeconds + 10 * writing.seconds());
        Snapshot::publish(folder, freedWhenWritten.tag(), updatesLatest);
        onWhole();
    });
}

void ScriptSaver::awaitCopy() {
    if (m_copied.valid())
        std::exchange(m_copied, {}).wait();
    if (m_work.valid() && m_work.wait_for(0s) == std::future_status::ready)
        m_work.get();
}

void ScriptSaver::await() {
    if (m_work.valid())
        m_work.get();
}

} // namespace shardscope::training
