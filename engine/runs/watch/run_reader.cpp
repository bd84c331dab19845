#include "engine/runs/watch/run_reader.h"

#include "engine/formats/open.h"
#include "engine/formats/series.h"

namespace shardscope {
namespace {

std::vector<fs::path> checkpointsBelow(const fs::path& folder) try {
    return listCheckpoints(folder);
} catch (const Error&) {
    return {}; // The script has not made the folder yet, or prunes it just now.
}

} // namespace

RunReader::RunReader(const fs::path& folder, bool once)
    : history(folder, once ? Index{16} << 20 : std::numeric_limits<Index>::max()), m_once(once) {}

void RunReader::update(Task& task) {
    using namespace std::chrono;
    history.update(task);
    const Attempt& attempt = history.attempt();
    const auto start = steady_clock::now();
    if (!attempt.script || start < m_nextSurvey)
        return;
    if (const fs::path folder = history.run().checkpointsOf(attempt); std::exchange(m_folder, folder) != folder)
        scalars.emplace(folder);
    std::vector<fs::path> found = checkpointsBelow(m_folder);
    // A folder that is slow to list is listed less often, so that it does not keep a shared disk busy.
    m_nextSurvey = start + 20 * (steady_clock::now() - start - 20ms);
    verifyNewest(std::move(found), task);
    if (!attempt.watched)
        scalars->updateScalars(task);
}

void RunReader::verifyNewest(std::vector<fs::path> found, Task& task) {
    std::ranges::stable_sort(found, std::greater(),
                             [](const fs::path& path) { return numberInName(path.filename().string()); });
    const auto isWhole = [](const CheckpointWatch::Verdict& verdict) { return verdict.checkpoint.damage.empty(); };
    for (Index count = m_once ? 8 : std::ssize(found);; count *= 2) {
        checkpoints.update({found.begin(), found.begin() + std::min(count, std::ssize(found))}, task);
        if (count >= std::ssize(found) || std::ranges::any_of(checkpoints.verdicts(), isWhole))
            return;
    }
}

} // namespace shardscope
