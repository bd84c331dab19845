#include "engine/runs/launch/checkpoint_copies.h"

#include "engine/analysis/verify/verify.h"
#include "engine/conversion/copy.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/launch/preflight.h"
#include "engine/runs/launch/supervision.h"
#include "engine/storage/memory_store.h"
#include "engine/support/text.h"

#include <csignal>
#include <ranges>

namespace shardscope {
namespace {

/// Returns nothing unless a whole checkpoint is there. A store that does not answer throws.
std::optional<Index> stepAt(const Location& copy) {
    try {
        if (const Layout layout = openCheckpoint(copy); layout.whole())
            return layout.state.step.value_or(numberInName(copy.name()).value_or(0));
    } catch (const Error&) {
        return std::nullopt;
    }
    return std::nullopt;
}

} // namespace

std::string placeForCopies(const RunSpec& spec) {
    const RunFolder run(spec.out);
    return !spec.copyTo.empty()     ? Location(spec.copyTo).resolved().string()
           : run.attemptCount() > 0 ? run.lastAttempt().copyTo
                                    : "";
}

void checkPlaceForCopies(const RunSpec& spec, Index firstStep) {
    const std::string place = placeForCopies(spec);
    if (place.empty() || (spec.copyTo.empty() && spec.resume.value_or("").empty()))
        return;
    const Location folder(place);
    for (const Finding& obstacle : folder.store().obstaclesAt(folder / "copy", 0, true))
        refuse("copy_to: {}. {}", obstacle.message, obstacle.advice);
    if (folder.isFile())
        refuse("copy_to: {} is a file", place);
    if (!folder.exists() || listCheckpoints(place).empty())
        return;
    Task task;
    for (const CheckpointVerdict& saved : findLatest({.folder = place}, task).checkpoints)
        if (saved.whole && (firstStep == 0 || saved.step.value_or(0) > firstStep))
            refuse("copy_to: this run would replace checkpoints such as {}; resume from there, or give --copy-to "
                   "another place",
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
    : m_run(run), m_place(attempt.copyTo), m_started(attempt.started), m_firstStep(attempt.resumeStep),
      m_task([this](const Progress&) {
          if (SignalCatcher::interrupts() > 1 || fs::exists(m_run.requestFile(m_run.attemptCount(), RunRequest::Kill)))
              m_task.cancel();
      }),
      m_status(run.copyStatus()) {
    if (m_place.empty())
        return;
    m_rollbacks = rollbacksOf(run);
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
    std::vector<CheckpointWatch::Verdict> verdicts = m_watch.verdicts();
    std::erase_if(verdicts, [&](const CheckpointWatch::Verdict& verdict) {
        return !verdict.checkpoint.damage.empty() || std::ranges::any_of(m_rollbacks, [&](const Attempt& rollback) {
            return abandons(rollback, verdict.checkpoint.path, verdict.checkpoint.step,
                            [&] { return verdict.written; });
        });
    });
    const auto copyOf = [&](const fs::path& path) {
        return Location(m_place) / (path == saves ? "" : path.lexically_relative(saves).native());
    };
    const auto isIn = [](const std::map<fs::path, double>& done, const CheckpointWatch::Verdict& verdict) {
        const auto found = done.find(verdict.checkpoint.path);
        return found != done.end() && found->second == verdict.written;
    };
    // The newest comes first, as it is worth most, and the run may remove the others at any time.
    for (const CheckpointWatch::Verdict& verdict : verdicts | std::views::reverse) {
        const fs::path path = verdict.checkpoint.path;
        try {
            if (!isIn(m_copied, verdict) && !isIn(m_passedOver, verdict))
                (copyOne(verdict, copyOf(path)) ? m_copied : m_passedOver)[path] = verdict.written;
        } catch (const Error&) {
            // A trainer prunes by renaming or deleting.
            if (fs::exists(path))
                throw;
        }
    }
    copyMarkers(saves);
    if (!verdicts.empty() && isIn(m_passedOver, verdicts.back()))
        fail("{} is kept, as it was saved after step {}, where this run started; give --copy-to another place",
             copyOf(verdicts.back().checkpoint.path).string(), m_firstStep);
}

bool CheckpointCopier::copyOne(const CheckpointWatch::Verdict& verdict, const Location& copy) {
    const RunCheckpoint& saved = verdict.checkpoint;
    copy.store().forget();
    const std::optional<Index> stepThere = m_begun.contains(saved.path) ? std::nullopt : stepAt(copy);
    if (stepThere != saved.step || verdict.written > m_started) {
        if (stepThere > m_firstStep)
            return false;
        m_begun.insert(saved.path);
        copyCheckpoint(saved.path, copy, m_task);
    }
    if (saved.step >= m_newestStep) {
        m_status.newest = copy.string();
        m_newestStep = saved.step;
    }
    return true;
}

/// DeepSpeed and Megatron find their checkpoint through these. Each follows only once its checkpoint is there.
void CheckpointCopier::copyMarkers(const fs::path& saves) {
    for (const TagMarker& marker : tagMarkers()) {
        const fs::path file = saves / marker.file;
        const std::string text = fs::exists(file) ? readText(file) : "";
        if (!m_copied.contains(saves / marker.folderOf(trimmed(text))) || m_markers[file] == text)
            continue;
        copyCheckpoint(fileInMemory(marker.file, text), Location(m_place) / marker.file, m_task);
        m_markers[file] = text;
    }
}

} // namespace shardscope
