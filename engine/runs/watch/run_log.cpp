#include "engine/runs/watch/history.h"
#include "engine/support/text.h"

namespace shardscope {

RunLogReply readRunLog(const RunLogRequest& request) {
    constexpr Index mostBytes = 8 << 20;
    const RunFolder run(request.run);
    const int count = run.lastAttempt().number;
    const int attempt = request.attempt.value_or(count);
    if (attempt < 1 || attempt > count)
        refuse("the run has {}, and none with the number {}", counted(count, "attempt"), attempt);
    if (request.bytes < 0 || request.bytes > mostBytes)
        refuse("at most {} of a log can be asked for", formatBytes(mostBytes));
    const fs::path file = request.rank ? run.rankFile(attempt, *request.rank, "log") : run.outputFile(attempt);
    if (request.rank && !fs::exists(file))
        refuse("rank {} has no log of its own in attempt {}; only the Python ranks of `shardscope run` get one",
               *request.rank, attempt);
    return {file.string(), tailOfOutput(file, request.bytes)};
}

} // namespace shardscope
