#include "engine/runs/launch/checkpoint_copies.h"

#include "engine/analysis/verify/verify.h"
#include "engine/conversion/copy.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/launch/supervision.h"
#include "engine/storage/memory_store.h"
#include "engine/support/text.h"

#include <csignal>
#include <ranges>

namespace shardscope {
namespace {

bool isWhole(const Location& checkpoint) try { return openCheckpoint(checkpoint).whole(); } catch (const Error&) {
    return false;
}

} // namespace

std::string placeForCopies(const RunSpec& spec) {
    const RunFolder run(spec.out);
    return !spec.copyTo.empty()     ? Location(spec.copyTo).resolved().string()
           : run.attemptCount() > 0 ? run.lastAttempt().copyTo
                                    : "";
}

void checkPlaceForCopies(const std::string& place, Index firstStep) {
    const Location folder = Location(place).resolved();
    for (const Finding& obstacle : folder.store().obstaclesAt(folder / "copy", 0, true))
        refuse("copy_to: {}. {}", obstacle.message, obstacle.advice);
    if (folder.isFile())
        refuse("copy_to: {} is a file", place);
    if (!folder.exists() || listCheckpoints(place).empty())
        return;
    Task task;
    for (const CheckpointVerdict& saved : findLatest({.folder = place}, task).checkpoints)
        if (saved.whole && (firstStep == 0 || saved.step.value_or(0) > firstStep))
            refuse("copy_to: this run would replace checkpoints such as {}; resume from there, or choose another place",
                   saved.path);
}

bool fetchResumed(const RunFolder& run, const Attempt& attempt) {
    if (!isObjectUrl(attempt.resume))
        return true;
    // The store still has what an earlier attempt has fetched.
    for (int earlier = 1; earlier < attempt.number; ++earlier) {
        std::error_code ignored;
        fs::remove_all(run.fetchedFolder(earlier), ignored);
    }
    Task task([&](const Progress&) {
        if (SignalCatcher::lastSignal() != 0 || isStopping(run, attempt.number) ||
            fs::exists(run.requestFile(attempt.number, RunRequest::Kill)))
            task.cancel();
    });
    try {
        copyCheckpoint(attempt.resume, run.checkpointToLoad(attempt), task);
    } catch (const Error&) {
        if (!task.cancelled())
            throw;
    }
    return !task.cancelled();
}

CheckpointCopier::CheckpointCopier(const RunFolder& run, const Attempt& attempt)
    : m_run(run), m_place(attempt.copyTo), m_started(attempt.started), m_task([this](const Progress&) {
          if (SignalCatcher::interrupts() > 1 || fs::exists(m_run.requestFile(m_run.attemptCount(), RunRequest::Kill)))
              m_task.cancel();
      }),
      m_status(run.copyStatus()) {
    if (!m_place.empty())
        m_thread = repeatEvery(std::chrono::seconds(5), [this] { copyNewOnes(); });
}

void CheckpointCopier::finish(RunOutcome& outcome) {
    // A run near its time limit must requeue itself in time, and makes the copy when it is back.
    if (outcome.message == killedMessage || (outcome.mayReturn && SignalCatcher::lastSignal() == SIGUSR1))
        m_task.cancel();
    m_thread = {};
    if (m_place.empty() || m_task.cancelled())
        return;
    copyNewOnes();
    // A script that deletes the machine after a success must not do so now.
    if (!m_status.problem.empty() && !m_task.cancelled() && outcome.state != RunState::Failed) {
        outcome.message = fmt::format("the run has {}, but {}", nameOf(outcome.state), m_status.problem);
        outcome.state = RunState::Failed;
    }
}

void CheckpointCopier::copyNewOnes() {
    const CopyStatus before = m_status;
    try {
        if (const fs::path saves = m_run.checkpointsOf(m_run.lastAttempt()); fs::is_directory(saves))
            copyAll(saves);
        m_status.problem.clear();
    } catch (const std::exception& error) {
        m_status.problem = fmt::format("a checkpoint is not copied to {}: {}", m_place, printable(error.what()));
    }
    try {
        if (m_status != before)
            replaceFile(m_run.copyStatusFile(), toText(toJson(m_status)) + '\n');
    } catch (const std::exception&) {
        return; // A full disk is when the copies matter most.
    }
}

void CheckpointCopier::copyAll(const fs::path& saves) {
    m_watch.update(listCheckpoints(saves), m_task);
    const std::vector<CheckpointWatch::Verdict> verdicts = m_watch.verdicts();
    // The newest comes first, as it is worth most, and the run may remove the others at any time.
    for (const CheckpointWatch::Verdict& verdict : verdicts | std::views::reverse) {
        const fs::path path = verdict.checkpoint.path;
        if (!verdict.checkpoint.damage.empty() || m_copied.contains({path, verdict.written}))
            continue;
        const Location copy = Location(m_place) / (path == saves ? "" : path.lexically_relative(saves).native());
        copy.store().forget();
        try {
            if (verdict.written > m_started || !isWhole(copy))
                copyCheckpoint(path, copy, m_task);
        } catch (const Error&) {
            // A trainer prunes by renaming or deleting.
            if (fs::exists(path))
                throw;
            continue;
        }
        m_copied.emplace(path, verdict.written);
        if (verdict.checkpoint.step >= m_newestStep) {
            m_status.newest = copy.string();
            m_newestStep = verdict.checkpoint.step;
        }
    }
    copyMarkers(saves);
}

/// DeepSpeed and Megatron find their checkpoint through these. Each follows only once its checkpoint is there.
void CheckpointCopier::copyMarkers(const fs::path& saves) {
    for (const TagMarker& marker : tagMarkers()) {
        const fs::path file = saves / marker.file;
        const std::string text = fs::exists(file) ? readText(file) : "";
        const std::string tag = saves / marker.folderOf(trimmed(text));
        const auto copied = m_copied.lower_bound({tag, 0});
        if (copied == m_copied.end() || copied->first != tag || m_markers[file] == text)
            continue;
        copyCheckpoint(fileInMemory(marker.file, text), Location(m_place) / marker.file, m_task);
        m_markers[file] = text;
    }
}

} // namespace shardscope
