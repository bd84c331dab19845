#include "engine/runs/watch/foreign_run.h"

#include "engine/analysis/values/damage.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/runs/watch/alerts.h"
#include "engine/runs/watch/tensorboard.h"
#include "engine/support/text.h"

#include <algorithm>
#include <array>

namespace shardscope {
namespace {

constexpr std::size_t maxEntries = 50'000;
constexpr std::size_t maxTags = 2000;
constexpr double liveSeconds = 600;

struct KnownSeries {
    const char* name;
    /// These are the Trainer's tags in TensorBoard and in its state, Megatron's, Megatron-DeepSpeed's, and DeepSpeed's.
    std::vector<std::string> tags;
};

const std::array<KnownSeries, 5> knownSeries{{
    {"loss", {"train/loss", "loss", "lm loss", "lm-loss-training/lm loss", "Train/Samples/train_loss"}},
    {"val_loss", {"eval/loss", "eval_loss", "lm loss validation", "lm-loss-validation/lm loss validation"}},
    {"lr",
     {"train/learning_rate", "learning_rate", "learning-rate", "learning-rate/learning-rate", "Train/Samples/lr"}},
    {"grad_norm", {"train/grad_norm", "grad_norm", "grad-norm", "grad-norm/grad-norm"}},
    {"loss_scale",
     {"train/loss_scale", "loss_scale", "loss-scale", "loss-scale/loss-scale", "Train/Samples/loss_scale"}},
}};

bool isBySamples(std::string_view tag) {
    return tag.starts_with("Train/Samples/");
}

/// Megatron repeats each scalar over other axes.
bool isRepeat(std::string_view tag) {
    return tag.ends_with(" vs samples") || tag.ends_with(" vs tokens");
}

struct Contents {
    /// The oldest comes first, because their names start with the time.
    std::vector<fs::path> eventFiles;
    fs::path trainerState;
    std::vector<fs::path> checkpoints;
};

Contents survey(const fs::path& folder) {
    Contents found;
    std::error_code error;
    std::size_t seen = 0;
    for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error), end;
         !error && entry != end && ++seen < maxEntries; entry.increment(error)) {
        const std::string name = entry->path().filename().string();
        const bool isCheckpoint = entry->is_directory() && isNamedAsCheckpoint(name);
        if (isCheckpoint)
            found.checkpoints.push_back(entry->path());
        else if (name.find("tfevents") != std::string::npos && entry->is_regular_file())
            found.eventFiles.push_back(entry->path());
        if (isCheckpoint || name.starts_with('.') || entry.depth() >= 3)
            entry.disable_recursion_pending();
    }
    std::ranges::sort(found.eventFiles, naturalLess, [](const fs::path& path) { return path.filename().string(); });
    std::ranges::sort(found.checkpoints, naturalLess, [](const fs::path& path) { return path.string(); });
    std::vector<fs::path> places = found.checkpoints;
    places.push_back(folder);
    for (const fs::path& place : places)
        if (const fs::path state = place / "trainer_state.json"; fs::is_regular_file(state, error))
            if (found.trainerState.empty() || fs::last_write_time(state) >= fs::last_write_time(found.trainerState))
                found.trainerState = state;
    return found;
}

double secondsOf(const FileStamp& stamp) {
    return static_cast<double>(stamp.modifiedNs) / 1e9;
}

/// Only the Trainer saves its arguments. These are the ones that a sweep usually varies.
Json trainerSettingsIn(const fs::path& folder) {
    const py::Value arguments = loadTrainerFile(Location(folder) / trainingArgumentsFile);
    Json settings = Json::Object();
    for (const char* key :
         {"learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "warmup_steps",
          "warmup_ratio", "max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps",
          "label_smoothing_factor", "seed", "bf16", "fp16"})
        if (const std::optional<double> value = py::scalarOf(arguments[key]))
            settings.set(key, *value);
    return settings;
}

} // namespace

bool isNamedAsCheckpoint(std::string_view name) {
    return name.starts_with("global_step") || name.starts_with("iter_") || name.starts_with("checkpoint-");
}

bool ForeignRun::hasScalars(const fs::path& folder) {
    const Contents contents = survey(folder);
    return !contents.eventFiles.empty() || !contents.trainerState.empty();
}

void ForeignRun::update(Task& task) {
    const std::vector<fs::path> checkpoints = updateScalars(task);
    if (checkpoints.empty() && m_eventFiles.empty() && !m_trainerState)
        refuse("{} is not a run: {}", m_folder.string(),
               fs::exists(m_folder)
                   ? "it has no attempts/1/attempt.json, TensorBoard file, trainer_state.json or checkpoint"
                   : "there is no such folder");
    m_checkpoints.update(checkpoints, task);
}

std::vector<fs::path> ForeignRun::updateScalars(Task& task) {
    Contents contents = survey(m_folder);
    for (const fs::path& path : contents.eventFiles)
        readEventFile(path, m_eventFiles[path], task);
    if (!contents.trainerState.empty())
        readTrainerState(contents.trainerState);
    // A checkpoint that is still being written has no arguments yet, and is tried again at the next look.
    if (m_settings.object().empty())
        damageIn(false, [&] {
            m_settings = trainerSettingsIn(contents.checkpoints.empty() ? m_folder : contents.checkpoints.back());
        });
    return std::move(contents.checkpoints);
}

void ForeignRun::say(Severity severity, std::string message) {
    if (m_log.size() < maxLogLines)
        m_log.push_back({.time = secondsSinceEpoch(), .severity = severity, .message = std::move(message)});
}

void ForeignRun::readEventFile(const fs::path& path, EventFile& file, Task& task) {
    const FileHandle handle = FileHandle::openToRead(path);
    const FileStamp stamp = handle.stamp();
    const std::string name = path.lexically_relative(m_folder).string();
    m_lastWritten = std::max(m_lastWritten, secondsOf(stamp));
    if (m_tailBytes && file.offset == 0 && stamp.size > *m_tailBytes) {
        // A record starts where a length is followed by its checksum.
        const std::string tail = handle.readAt(stamp.size - *m_tailBytes, *m_tailBytes);
        std::string_view rest = tail;
        while (!rest.empty() && parseTensorBoard(rest.substr(0, 12)).lost)
            rest.remove_prefix(1);
        file.offset = rest.size() < 12 ? 0 : stamp.size - std::ssize(rest);
    }
    for (Index block = 4 << 20; !file.lost && file.offset < stamp.size;) {
        task.checkCancelled();
        const ParsedScalars parsed =
            parseTensorBoard(handle.readAt(file.offset, std::min(block, stamp.size - file.offset)));
        if (file.offset == 0 && parsed.consumedBytes > 0)
            say(Severity::Note, "Reading " + name);
        bool wentBack = false;
        for (const Scalar& scalar : parsed.scalars) {
            if (isRepeat(scalar.tag) || (m_series.size() >= maxTags && !m_series.contains(scalar.tag)))
                continue;
            Series& series = m_series[scalar.tag];
            if (!series.empty() && scalar.step < series.steps().back() && !std::exchange(wentBack, true))
                say(Severity::Warning, fmt::format("{} goes back to step {}, and replaces what came before from there",
                                                   name, scalar.step));
            series.append(scalar.step, scalar.value);
            if (scalar.time > 0 && std::ranges::count(knownSeries[0].tags, scalar.tag) > 0)
                m_seconds.append(scalar.step, scalar.time - *(m_firstTime = m_firstTime.value_or(scalar.time)));
        }
        file.offset += parsed.consumedBytes;
        if (parsed.damagedRecords > 0)
            say(Severity::Warning,
                fmt::format("{}: left out {} with a wrong checksum", name, counted(parsed.damagedRecords, "record")));
        if (file.lost = parsed.lost; file.lost)
            say(Severity::Warning, fmt::format("{} is damaged at byte {}, and is not read further", name, file.offset));
        const bool nextIsComplete = parsed.nextRecordBytes > 0 && file.offset + parsed.nextRecordBytes <= stamp.size;
        // A record this large is a graph or a picture.
        if (nextIsComplete && parsed.nextRecordBytes > block)
            file.offset += parsed.nextRecordBytes;
        else if (parsed.consumedBytes == 0)
            break;
    }
}

void ForeignRun::readTrainerState(const fs::path& path) {
    const FileStamp stamp = stampOf(path);
    if (std::exchange(m_trainerState, stamp) == stamp)
        return;
    m_lastWritten = std::max(m_lastWritten, secondsOf(stamp));
    try {
        const Json state = readJson(path);
        m_steps = state["max_steps"].isNull() ? 0 : state["max_steps"].integer();
        // The Trainer's TensorBoard files say the same, and sooner.
        if (m_series.contains("train/loss"))
            return;
        for (const Json& entry : state["log_history"].array()) {
            const Index step = std::clamp<Index>(entry["step"].integer(), 0, Index{1} << 50);
            for (const auto& [key, value] : entry.object())
                if (value.isNumber() && key != "step" && m_series.size() < maxTags)
                    m_series[key].append(step, value.number());
        }
    } catch (const Error& error) {
        say(Severity::Warning, fmt::format("cannot use {}: {}", path.string(), error.what()));
    }
}

bool ForeignRun::countsSamples() const {
    return !m_series.empty() &&
           std::ranges::all_of(m_series, [](const auto& entry) { return isBySamples(entry.first); });
}

std::vector<std::pair<std::string, const Series*>> ForeignRun::shownSeries() const {
    std::map<std::string, const Series*> rest;
    const bool samples = countsSamples();
    for (const auto& [tag, series] : m_series)
        if (isBySamples(tag) == samples)
            rest.emplace(tag, &series);
    std::vector<std::pair<std::string, const Series*>> shown;
    for (const KnownSeries& known : knownSeries) {
        const auto tag = std::ranges::find_if(known.tags, [&](const std::string& each) { return rest.contains(each); });
        if (tag != known.tags.end())
            shown.emplace_back(known.name, rest.extract(*tag).mapped());
    }
    for (const auto& [tag, series] : rest)
        shown.emplace_back("tag/" + tag, series);
    return shown;
}

RunReport ForeignRun::report(const StepWindow& window, const WantedTags& tags) const {
    RunReport report{.status = {.path = m_folder.string(),
                                .foreign = true,
                                .countsSamples = countsSamples(),
                                .description = "Another trainer's run"},
                     .log = m_log,
                     .settings = m_settings};
    report.log.insert(report.log.end(), m_checkpoints.log().begin(), m_checkpoints.log().end());
    RunStatus& status = report.status;
    std::map<std::string, const Series*> byName;
    report.totals.seconds = knotsOf(m_seconds);
    for (const auto& [name, series] : shownSeries()) {
        addCurve(report, name, *series, window, tags);
        byName[name] = series;
        if (name.ends_with("/num_input_tokens_seen"))
            report.totals.tokens = knotsOf(*series);
        status.step = std::max(status.step, series->steps().back());
        if (name == "loss" || name == "val_loss")
            (name == "loss" ? status.loss : status.valLoss) = series->values().back();
    }
    for (const CheckpointWatch::Verdict& verdict : m_checkpoints.verdicts()) {
        if (status.countsSamples && !verdict.samples)
            continue;
        RunCheckpoint& checkpoint = report.checkpoints.emplace_back(verdict.checkpoint);
        checkpoint.step = status.countsSamples ? *verdict.samples : checkpoint.step;
    }
    std::ranges::stable_sort(report.checkpoints, {}, &RunCheckpoint::step);
    for (const RunCheckpoint& checkpoint : report.checkpoints) {
        status.step = std::max(status.step, checkpoint.step);
        if (checkpoint.damage.empty())
            status.checkpoint = checkpoint.path;
    }
    status.steps = status.countsSamples ? 0 : m_steps;
    status.state = status.steps > 0 && status.step >= status.steps     ? RunState::Finished
                   : secondsSinceEpoch() - m_lastWritten < liveSeconds ? RunState::Running
                                                                       : RunState::Stopped;
    if (status.state == RunState::Running)
        status.activity = "training";
    else if (status.state == RunState::Stopped)
        status.message = fmt::format("no scalar has been written in the last {:.0f} minutes", liveSeconds / 60);
    status.alerts = alertsOf(byName["loss"], byName["loss_scale"]);
    std::ranges::stable_sort(status.alerts, {}, &Alert::step);
    report.verdict = verdictOn(status, status.alerts, report.checkpoints, false);
    return report;
}

} // namespace shardscope
