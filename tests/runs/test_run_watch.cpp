// These tests read runs: events, histories, status, the watchdog, and other trainers' folders.

#include "engine/formats/open.h"
#include "engine/runs/watch/compression.h"
#include "engine/runs/watch/history.h"
#include "engine/runs/watch/status.h"
#include "engine/runs/watch/tensorboard.h"
#include "tests/fixtures/run_fixtures.h"

#include <cmath>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

RunReport reportOn(const fs::path& folder, const StepWindow& window = {.buckets = 1000}) {
    Task task;
    return reportOnRun(folder, window, task);
}

Curve curveOf(const std::vector<Curve>& curves, std::string_view name) {
    const auto found = std::ranges::find(curves, name, &Curve::name);
    return found == curves.end() ? Curve() : *found;
}

std::string logOf(const RunReport& report) {
    std::string text;
    for (const LogLine& line : report.log)
        text += line.message + '\n';
    return text;
}

/// The given seconds pass, in which the ranks of `beating` live but none progresses.
std::optional<RunOutcome> idle(Watchdog& watchdog, Heartbeats& heartbeats, int seconds,
                               const std::vector<std::size_t>& beating) {
    for (int second = 0; second < seconds; ++second) {
        for (const std::size_t rank : beating)
            ++heartbeats[rank]->beats;
        if (std::optional<RunOutcome> outcome = watchdog.observe(heartbeats, 1))
            return outcome;
    }
    return std::nullopt;
}

Heartbeats waitingRanks() {
    return Heartbeats(3, Heartbeat{{"node"}, 7, "backward", "all_reduce", 40, true});
}

} // namespace

class TestRunWatch : public QObject {
    Q_OBJECT
private slots:
    void summariesAgreeWithEveryValue() {
        std::mt19937 random(1);
        Series series;
        std::map<Index, double> truth;
        for (Index step = 1; truth.size() < 20'000; step += 1 + static_cast<Index>(random() % 3)) {
            if (random() % 4000 == 0)
                step = std::max<Index>(1, step - 500);
            truth.erase(truth.lower_bound(step), truth.end());
            series.append(step, truth[step] = static_cast<double>(random() % 1'000'000));
        }
        for (int trial = 0; trial < 50; ++trial) {
            const auto first = static_cast<Index>(100 + random() % 10'000);
            const Index last = first + 10 + static_cast<Index>(random() % 20'000);
            const int buckets = 1 + static_cast<int>(random() % 8);
            const Curve curve = series.summarize("", {first, last, buckets});
            std::vector<double> inside;
            for (auto at = truth.lower_bound(first); at != truth.upper_bound(last); ++at)
                inside.push_back(at->second);
            // The first and the last are the neighbours outside the window.
            QVERIFY(std::ssize(curve.steps) <= buckets + 3);
            QCOMPARE(curve.mean.front(), std::prev(truth.lower_bound(first))->second);
            QCOMPARE(*std::max_element(curve.high.begin() + 1, curve.high.end() - 1), std::ranges::max(inside));
            QCOMPARE(*std::min_element(curve.low.begin() + 1, curve.low.end() - 1), std::ranges::min(inside));
        }
    }

    void aMillionStepsLoseNoSpike() {
        Series series;
        for (Index step = 1; step <= 1'000'000; ++step)
            series.append(step, step == 123'457 ? 99 : step == 765'433 ? NAN : 2);
        const Curve all = series.summarize("loss", {.buckets = 500});
        QVERIFY(all.steps.size() <= 501);
        QCOMPARE(std::ranges::max(all.high), 99);
        QCOMPARE(all.nonFinite, std::vector<Index>{765'433});
        const Curve near = series.summarize("loss", {123'450, 123'460, 500});
        QCOMPARE(near.steps[8], 123'457);
        QCOMPARE(near.mean[8], 99);
    }

    void opensTheSampleOfVersionOne() {
        const RunReport report = reportOn(dataPath("runs/v1"));
        QCOMPARE(report.status.state, RunState::Finished);
        QCOMPARE(report.status.step, 12);
        QCOMPARE(report.resumes, std::vector<Index>{6});
        QCOMPARE(curveOf(report.curves, "loss").steps.size(), 12U);
        QVERIFY(report.freezeStep && report.ranks.at(1).memory);
        QVERIFY(logOf(report).find("cannot be read") == std::string::npos);
    }

    void followsAFileThatIsBeingWritten() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig(), 1);
        QCOMPARE(reportOn(scratch / "run").status.activity, "starting");
        script.recordSteps(1, 3, [](Index) { return 2; });
        const std::string line = formatEvent({1, 0, StepEvent{.step = 4, .loss = NAN}});
        script.appendBytes(0, line.substr(0, 50));
        QCOMPARE(reportOn(scratch / "run").status.step, 3);
        script.appendBytes(0, line.substr(50) + "garbage\n{\"v\":1,\"type\":\"from_the_future\"}\n");
        const RunReport report = reportOn(scratch / "run");
        QVERIFY(std::isnan(*report.status.loss));
        QCOMPARE(curveOf(report.curves, "loss").nonFinite, std::vector<Index>{4});
        QCOMPARE(curveOf(report.curves, "bytes_per_step").mean, (std::vector<double>{1000, 1000, 1000}));
        QCOMPARE(curveOf(report.curves, "tokens_per_second").mean[0], 6 * 16 / 0.5);
        VERIFY_CONTAINS(logOf(report), "1 line of the event file cannot be read");
    }

    void aResumeGoesBackOnLaterSteps() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig(), 2);
        script.record(0, {ValidationEvent{2, 20}});
        script.recordSteps(1, 2000, [](Index step) { return step; });
        script.record(0, {ValidationEvent{2000, 50}});
        QCOMPARE(reportOn(scratch / "run").status.valLoss, 50);
        script.beginAttempt(tinyConfig(), 3, 3);
        const RunStatus resumed = statusOf(script.run);
        QCOMPARE(resumed.step, 3);
        QCOMPARE(resumed.loss, 3);
        QCOMPARE(resumed.valLoss, 20);
        script.recordSteps(4, 5, [](Index) { return 0.5; });
        script.end(RunState::Stopped, 5);
        const RunReport report = reportOn(scratch / "run");
        QCOMPARE(curveOf(report.curves, "loss").mean, (std::vector<double>{1, 2, 3, 0.5, 0.5}));
        QCOMPARE(report.status.state, RunState::Stopped);
        QCOMPARE(report.ranks.size(), 3U);

        fs::remove_all(scratch / "run");
        script = ScriptedRun(scratch / "run");
        script.beginAttempt(tinyConfig(), 1);
        script.recordSteps(1, 1, [](Index) { return 7; });
        QCOMPARE(curveOf(reportOn(scratch / "run").curves, "loss").mean, std::vector<double>{7});
    }

    void aRunWhoseProcessesAreGoneHasFailed() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig(), 2);
        ProcessId supervisor = currentProcess();
        replaceFile(script.run.supervisorFile(1), toText(toJson(supervisor)));
        QCOMPARE(statusOf(script.run).state, RunState::Running);
        ++supervisor.started;
        replaceFile(script.run.supervisorFile(1), toText(toJson(supervisor)));
        const Outcome outcome = runShardscope({"status", scratch / "run"});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.output, "failed: the run has vanished");
        script.record(1, {EndEvent{3, RunState::Failed, "out of memory"}});
        QCOMPARE(statusOf(script.run).message, "rank 1 failed: out of memory");
    }

    void watchdogNamesTheRankThatOthersWaitFor() {
        Watchdog watchdog(3, 100);
        Heartbeats heartbeats = waitingRanks();
        heartbeats[1] = Heartbeat{{"slow"}, 7, "forward", "all_gather", 39, false};
        QVERIFY(!idle(watchdog, heartbeats, 90, {0, 1, 2}));
        ++heartbeats[1]->progress;
        QVERIFY(!idle(watchdog, heartbeats, 90, {0, 1, 2}));
        const std::optional<RunOutcome> outcome = idle(watchdog, heartbeats, 20, {0, 1, 2});
        QVERIFY(outcome);
        VERIFY_CONTAINS(outcome->message, "rank 1 on slow stalled in forward at step 7");
        QVERIFY(outcome->ranks[1].blamed && !outcome->ranks[0].blamed);
        QCOMPARE(outcome->ranks[2].collective, "all_reduce");
    }

    void watchdogNamesASilentRankSooner() {
        Watchdog watchdog(3, 600);
        Heartbeats heartbeats = waitingRanks();
        VERIFY_CONTAINS(idle(watchdog, heartbeats, 65, {0, 1}).value().message,
                        "rank 2 on node stalled: no sign of life");
    }

    void watchdogBlamesNoRankForTheNetwork() {
        Watchdog watchdog(3, 10);
        Heartbeats heartbeats = waitingRanks();
        VERIFY_CONTAINS(idle(watchdog, heartbeats, 15, {0, 1, 2}).value().message,
                        "all ranks have waited in all_reduce");
    }

    void watchdogAllowsForASlowStart() {
        Watchdog watchdog(3, 1);
        Heartbeats heartbeats{Heartbeat(), std::nullopt, Heartbeat()};
        QVERIFY(!idle(watchdog, heartbeats, 100, {0, 2}));
        VERIFY_CONTAINS(idle(watchdog, heartbeats, 30, {0, 2}).value().message, "rank 1 did not start");
    }

    void reportsOnCompression() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig({"optimizer.type=OneBitAdam", "zero_optimization.stage=0", "steps=200",
                                        "optimizer.params.freeze_step=100", "optimizer.params.betas=[0.9,0.9]"}),
                            2);
        // All-reducing 6,320 floats over two ranks sends 25,280 bytes.
        constexpr Index plain = 25'280;
        for (const int rank : {0, 1})
            script.record(rank, {StartEvent{0, "cpu", {"h.0.a", "h.0.b", "h.1.a"}, {10, 20, 30}}});
        for (Index step = 1; step <= 110; ++step) {
            const bool compressed = step > 100;
            script.record(
                0, {StepEvent{.step = step,
                              .compressed = compressed,
                              .compute = compressed ? 0.75 : 0.25,
                              .bytesSent = std::min<Index>(step, 100) * plain + std::max<Index>(0, step - 100) * 280}});
            if (step % 5 == 0 && !compressed)
                script.record(0, {VarianceEvent{step, static_cast<double>(std::min<Index>(step, 40))}});
        }
        script.record(0, {FreezeEvent{100, {0, 7, 0}}, CompressionEvent{105, {3, 4, 1}, {0, 0, 2}, {6, 8, 4}, 0.9}});
        script.record(1, {CompressionEvent{105, {0, 3, 4}, {1, 0, 0}, {1, 1, 1}}});
        Task task;
        const CompressionReport report = reportOnCompression({.run = scratch / "run", .byTensor = false}, task);
        QCOMPARE(report.map.rows, (std::vector<std::string>{"h.0", "h.1"}));
        QCOMPARE(report.map.values, (std::vector<float>{0.5F, 0.25F}));
        QCOMPARE(report.ranks.at(1).worker, 5);
        QCOMPARE(report.ranks.at(0).server, 2);
        QCOMPARE(report.masked.at(0).name, "h.0.b");
        QCOMPARE(curveOf(report.curves, "cosine").mean, std::vector<double>{0.9});
        QCOMPARE(report.settledStep, 50);
        VERIFY_CONTAINS(report.advice->advice, "A freeze_step of 50 would start compressing 50 steps sooner");
        QCOMPARE(report.traffic->saved, 10 * 25'000);
        QCOMPARE(report.traffic->breakEvenSpeed, 25'000 / 0.5);
    }

    void anOlderRunWithKeysThatAreNowRefusedKeepsItsPrediction() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig({"optimizer.type=OneBitAdam", "zero_optimization.stage=0",
                                        "optimizer.params.freeze_step=2", "gradient_cliping=1"}),
                            2);
        script.record(0, {StepEvent{.step = 1}, StepEvent{.step = 2, .compressed = true, .bytesSent = 280}});
        Task task;
        const CompressionReport report = reportOnCompression({.run = scratch / "run"}, task);
        QCOMPARE(report.traffic.value().plainPerStep, 25'280);
        VERIFY_CONTAINS(report.advice->advice, "Set freeze_step to 4 or later");
    }

    void readsTheErrorsOfDeepSpeedsOneBitCheckpoint() {
        Task task;
        const CompressionReport report =
            compressionOf(openCheckpoint(checkpointCase("onebit-adam-fp16-dp2")), {}, task);
        QCOMPARE(report.absence, "");
        QCOMPARE(report.map.columns, std::vector<Index>{0});
        QCOMPARE(report.map.values.size(), report.map.rows.size());
        QVERIFY(std::abs(*report.ranks.at(0).worker / 0.88913919 - 1) < 1e-5); // PyTorch gave this.
        VERIFY_CONTAINS(compressionOf(openCheckpoint(checkpointCase("zero2-fp16-dp4")), {}, task).absence,
                        "no compression errors");
    }

    void readsMegatronsTensorBoardFile() {
        if (publicPath("events").empty())
            QSKIP("SHARDSCOPE_PUBLIC_DATA is not set");
        const RunReport report = reportOn(publicPath("events"));
        QVERIFY(report.status.foreign);
        QCOMPARE(curveOf(report.curves, "loss").steps.size(), 100U);
        QCOMPARE(curveOf(report.curves, "grad_norm").steps.size(), 84U);
        QVERIFY(!curveOf(report.curves, "tag/params-norm").steps.empty());
        QVERIFY(curveOf(report.curves, "tag/lm loss vs samples").steps.empty());
    }

    void survivesADamagedTensorBoardFile() {
        const Scratch scratch;
        TensorBoardWriter(scratch / "logs", {}).write({{1, 0, ValidationEvent{1, 1}}, {1, 0, ValidationEvent{2, 2}}});
        const std::string bytes = readFile(fs::directory_iterator(scratch / "logs")->path());
        QCOMPARE(parseTensorBoard(bytes).scalars.size(), 2U);
        for (std::size_t at = 0; at < bytes.size(); ++at) {
            const ParsedScalars cut = parseTensorBoard(std::string_view(bytes).substr(0, at));
            QVERIFY(cut.scalars.size() < 2 && !cut.lost && cut.damagedRecords == 0);
            std::string flipped = bytes;
            flipped[at] ^= 4;
            const ParsedScalars damaged = parseTensorBoard(flipped);
            QVERIFY(damaged.lost || damaged.damagedRecords == 1);
        }
    }

    void watchesATrainersFolder() {
        const Scratch scratch;
        const fs::path first = scratch.copy(checkpointCase("zero2-fp16-dp4"), "out/checkpoint-3");
        replaceFile(first / "trainer_state.json", R"({"max_steps": 6, "log_history": [
            {"step": 1, "loss": 3.0, "learning_rate": 1e-4, "epoch": 0.1}, {"step": 3, "loss": NaN},
            {"step": 3, "eval_loss": 2.5}]})");
        RunReport report = reportOn(scratch / "out");
        QCOMPARE(report.status.state, RunState::Running);
        QCOMPARE(report.status.valLoss, 2.5);
        QCOMPARE(curveOf(report.curves, "loss").nonFinite, std::vector<Index>{3});
        QCOMPARE(curveOf(report.curves, "tag/epoch").mean, std::vector<double>{0.1});
        QCOMPARE(report.checkpoints.at(0).damage, "");

        const fs::path shard = "global_step3/zero_pp_rank_2_mp_rank_00_optim_states.pt";
        const fs::path second = scratch.copy(checkpointCase("zero2-fp16-dp4"), "out/checkpoint-6");
        fs::resize_file(second / shard, 100);
        report = reportOn(scratch / "out");
        VERIFY_CONTAINS(report.checkpoints.at(1).damage, "zero_pp_rank_2");
        QCOMPARE(fs::path(report.status.checkpoint).filename(), "checkpoint-3");

        QTest::qSleep(20);
        fs::copy_file(first / shard, second / shard, fs::copy_options::overwrite_existing);
        VERIFY_CONTAINS(reportOn(scratch / "out").checkpoints.at(1).damage, "trainer_state.json is missing");
        fs::copy_file(first / "trainer_state.json", second / "trainer_state.json");
        replaceFile(scratch / "out/trainer_state.json",
                    R"({"max_steps": 6, "log_history": [{"step": 6, "loss": 1.0}]})");
        const Json status = statusOfRun(scratch / "out");
        QCOMPARE(status["state"].string(), "finished");
        QCOMPARE(status["loss"].number(), 1);
        QCOMPARE(reportOn(scratch / "out").checkpoints.at(1).damage, "");
        VERIFY_CONTAINS(runShardscope({"stop", scratch / "out"}).errors, "is not a run");
        VERIFY_CONTAINS(errorOf([&] { reportOn(scratch / "nothing"); }), "no such folder");
    }
};

TEST_CLASS(TestRunWatch)
#include "test_run_watch.moc"
