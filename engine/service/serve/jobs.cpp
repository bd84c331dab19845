#include "engine/runs/folder/event_file.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/serve/server.h"
#include "engine/support/printable.h"
#include "engine/support/process.h"
#include "engine/support/text.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <csignal>
#include <thread>

namespace shardscope {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int jobVersion = 1;
constexpr std::size_t maxEndedJobs = 30;
constexpr std::size_t maxMessageBytes = 4096;

struct JobFile {
    int version = jobVersion;
    Conversion conversion;
    SHARDSCOPE_FIELDS(version, conversion)
};

fs::path jobsFolder() {
    if (const fs::path state = environmentValue("XDG_STATE_HOME"); !state.empty())
        return state / "shardscope/jobs";
    if (const fs::path home = environmentValue("HOME"); !home.empty())
        return home / ".local/state/shardscope/jobs";
    refuse("jobs are kept under XDG_STATE_HOME or HOME, and neither is set");
}

fs::path folderOf(const std::string& id) {
    if (id.find_first_of("/.") != std::string::npos || !fs::exists(jobsFolder() / id / "job.json"))
        refuse("there is no job '{}'", id);
    return jobsFolder() / id;
}

Conversion conversionOf(const fs::path& folder) {
    const fs::path path = folder / "job.json";
    const auto job = fromJson<JobFile>(readJson(path));
    if (job.version != jobVersion)
        refuse("{} has version {}, and this Shardscope reads version {}", path.string(), job.version, jobVersion);
    job.conversion.destination(); // Refuses one that is neither a merge nor a reshape.
    return job.conversion;
}

/// A torn last record is still being written, and does not count.
JobStatus lastEvent(const fs::path& folder) {
    std::string text = tailOfFile(folder / "events.jsonl", 16 * maxMessageBytes);
    const std::size_t end = text.rfind('\n');
    if (end == std::string::npos)
        return {.phase = "Starting"};
    text.resize(end);
    return fromJson<JobStatus>(parseJson(text.substr(text.rfind('\n') + 1), "events.jsonl"));
}

bool processIsGone(const fs::path& folder) {
    const fs::path path = folder / "process.json";
    if (!fs::exists(path))
        return fs::file_time_type::clock::now() - fs::last_write_time(folder / "job.json") > 1min;
    return livenessOf(fromJson<ProcessId>(readJson(path))) == Liveness::Gone;
}

JobStatus statusOf(const fs::path& folder) {
    // The order matters: a process that is gone has written all that it ever will.
    const bool gone = processIsGone(folder);
    JobStatus status = lastEvent(folder);
    status.id = folder.filename();
    status.conversion = conversionOf(folder);
    if (gone && status.state == JobState::Running) {
        status.state = JobState::Failed;
        status.message = fmt::format("the job's process ended without a result, as when it is killed. {}",
                                     trimmed(tailOfFile(folder / "output.log", 1000)));
    }
    return status;
}

fs::path makeJobFolder() {
    fs::create_directories(jobsFolder());
    for (;;) {
        const auto now = std::chrono::system_clock::now();
        fs::path folder = jobsFolder() / fmt::format("{:%Y%m%d-%H%M%S}-{:06}", fmt::gmtime(now),
                                                     now.time_since_epoch() / 1us % 1'000'000);
        if (fs::create_directory(folder))
            return folder;
    }
}

class EventLog {
public:
    explicit EventLog(const fs::path& folder) : m_file(FileHandle::openToWrite(folder / "events.jsonl")) {}

    void report(const Progress& progress) {
        const auto now = Clock::now();
        if (progress.done == 0)
            m_phaseStart = now;
        else if (now - m_reported < 200ms)
            return;
        m_reported = now;
        append({.phase = progress.phase,
                .done = progress.done,
                .total = progress.total,
                .bytesPerSecond = rateSince(m_phaseStart, progress.done)});
    }

    void finish(JobState state, Index bytes, const std::string& message) {
        append({.state = state,
                .done = bytes,
                .total = bytes,
                .bytesPerSecond = rateSince(m_start, bytes),
                .message = message.substr(0, maxMessageBytes)});
    }

private:
    static double secondsSince(Clock::time_point start) {
        return std::chrono::duration<double>(Clock::now() - start).count();
    }
    static double rateSince(Clock::time_point start, Index bytes) {
        return static_cast<double>(bytes) / std::max(secondsSince(start), 1e-6);
    }

    void append(JobStatus event) {
        event.seconds = secondsSince(m_start);
        Json record = toJson(event);
        // The folder's name and job.json give these two.
        std::erase_if(record.object(),
                      [](const auto& field) { return field.first == "id" || field.first == "conversion"; });
        record.set("version", jobVersion);
        m_file.writeAt(m_file.stamp().size, toText(record) + '\n');
    }

    FileHandle m_file;
    Clock::time_point m_start = Clock::now();
    Clock::time_point m_phaseStart = m_start;
    Clock::time_point m_reported;
};

std::atomic<bool> signalled = false;

/// A file, unlike a signal, also reaches a job on another host that shares the home folder.
std::jthread cancelOnRequest(const fs::path& folder, Task& task) {
    for (const int signal : {SIGINT, SIGTERM})
        std::signal(signal, [](int) { signalled = true; });
    const auto look = [&task, request = folder / "cancel"] {
        if (std::error_code ignored; signalled || fs::exists(request, ignored))
            task.cancel();
    };
    look();
    return repeatEvery(50ms, look);
}

} // namespace

ConversionReply handle(const DryRunRequest& request, Context& context) {
    Conversion conversion = request.conversion;
    if (conversion.merge)
        conversion.merge->write.dryRun = true;
    if (conversion.reshape)
        conversion.reshape->write.dryRun = true;
    return convert(conversion, context);
}

JobStatus handle(const StartJobRequest& request, Context&) {
    if (request.conversion.write().dryRun)
        refuse("a job writes; for a dry run there is the operation 'dry_run'");
    const fs::path folder = makeJobFolder();
    try {
        replaceFile(folder / "job.json", toText(toJson(JobFile{.conversion = request.conversion}), true));
        const ProcessId process =
            startDetached({.arguments = {executablePath(), "job", folder}, .output = folder / "output.log"});
        replaceFile(folder / "process.json", toText(toJson(process)));
    } catch (const Error&) {
        fs::remove_all(folder);
        throw;
    }
    return statusOf(folder);
}

JobsReply handle(const JobsRequest& request, Context&) {
    if (!request.cancel.empty())
        replaceFile(folderOf(request.cancel) / "cancel", "");
    if (!request.forget.empty()) {
        if (statusOf(folderOf(request.forget)).state == JobState::Running)
            refuse("job {} is still running; cancel it first", request.forget);
        fs::remove_all(folderOf(request.forget));
    }
    std::error_code ignored;
    std::vector<fs::path> folders(fs::directory_iterator(jobsFolder(), ignored), {});
    std::ranges::sort(folders, std::greater());
    JobsReply reply;
    std::size_t ended = 0;
    for (const fs::path& folder : folders) {
        try {
            JobStatus status = statusOf(folder);
            if (status.state != JobState::Running && ++ended > maxEndedJobs)
                fs::remove_all(folder, ignored);
            else
                reply.jobs.push_back(std::move(status));
        } catch (const std::exception&) {
            continue; // Being made or forgotten just now, or of another version: not ours to show.
        }
    }
    return reply;
}

int runJob(const fs::path& folder) {
    const Conversion conversion = conversionOf(folder);
    EventLog log(folder);
    Task task([&log](const Progress& progress) { log.report(progress); });
    const std::jthread watcher = cancelOnRequest(folder, task);
    try {
        CheckpointCache checkpoints;
        Context context{task, checkpoints};
        const ConversionReply reply = convert(conversion, context);
        log.finish(JobState::Finished, reply.diskBytes, {});
        return 0;
    } catch (const std::exception& error) {
        log.finish(exitStatusOf(error) == 130 ? JobState::Cancelled : JobState::Failed, 0, printableMessage(error));
        return exitStatusOf(error);
    }
}

} // namespace shardscope
