// These tests write a run's events as ranks would, and check what the rules and the joining of shards make of them.

#include "engine/runs/watch/alerts.h"
#include "engine/runs/watch/history.h"
#include "tests/fixtures/run_fixtures.h"

#include <cmath>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;

class TestAlerts : public QObject {
    Q_OBJECT

    static std::string alertsOfLosses(const std::function<double(Index)>& loss, Index steps = 3000) {
        const Scratch scratch;
        ScriptedRun scripted(scratch / "run");
        scripted.beginAttempt(tinyConfig(), 1);
        scripted.recordSteps(1, steps, loss);
        std::string text;
        const Json status = statusOfRun(scripted.run.path());
        for (const Json& alert : status["alerts"].array())
            text += fmt::format("{} {};", alert["code"].string(), alert["step"].integer());
        return text;
    }

    static LayersEvent half(Index step, double squares) {
        return {
            .step = step, .layers = {"a", "b"}, .totals = {8, 4}, .elements = {4, 4}, .weightSquares = {squares, 1}};
    }

private slots:
    void aNoisyHealthyRunRaisesNone() {
        std::mt19937 random(1);
        std::normal_distribution<double> noise;
        QCOMPARE(alertsOfLosses([&](Index step) { return 2 + 9 / std::sqrt(step) + 0.15 * noise(random); }), "");
        // A model that has learnt its data by heart has losses near zero, which differ by large factors.
        QCOMPARE(alertsOfLosses([&](Index step) {
                     return 3 * std::exp(-0.05 * static_cast<double>(step)) + 1e-5 * std::exp(2 * noise(random));
                 }),
                 "");
    }

    void aSpikeIsNamedOnceAtTheStepWhereItBegan() {
        const auto calm = [](Index step) { return 2.5 + 0.01 * std::sin(step); };
        QCOMPARE(alertsOfLosses([&](Index step) { return calm(step) + (step == 700 || step == 705 ? 1 : 0); }),
                 "loss_spike 700;");
        QCOMPARE(alertsOfLosses([&](Index step) { return calm(step) + 0.15 * std::clamp<double>(step - 899, 0, 8); }),
                 "loss_spike 900;");
        QCOMPARE(alertsOfLosses([&](Index step) { return step == 15 ? 40 : 5 - 0.1 * static_cast<double>(step); }, 30),
                 "loss_spike 15;");
        // The steep fall before it must not pass for noise.
        QCOMPARE(
            alertsOfLosses(
                [&](Index step) { return step == 23 ? 9.5 : std::max(3.0, 5.8 - 0.17 * static_cast<double>(step)); },
                40),
            "loss_spike 23;");
        QCOMPARE(alertsOfLosses([&](Index step) { return step >= 42 ? NAN : calm(step); }), "non_finite 42;");
    }

    void aResumeTakesBackTheAlertsOfTheStepsThatItRepeats() {
        const Scratch scratch;
        ScriptedRun scripted(scratch / "run");
        scripted.beginAttempt(tinyConfig(), 1);
        scripted.recordSteps(1, 12, [](Index step) { return step > 10 ? NAN : 1.0; });
        QCOMPARE(statusOfRun(scripted.run.path())["alerts"].array().size(), 1U);
        scripted.beginAttempt(tinyConfig(), 1, 10);
        QVERIFY(statusOfRun(scripted.run.path())["alerts"].array().empty());
    }

    void theLastHealthyCheckpointIsBeforeTheSpikeAndNotBeforeItsWake() {
        const std::vector<Alert> alerts{{{Severity::Warning, "loss_spike", "the loss jumped"}, 260},
                                        {{Severity::Warning, "sudden_change", "a layer changed"}, 300},
                                        {{Severity::Warning, "update_outlier", "a layer hardly trains"}, 400}};
        QCOMPARE(verdictOn({}, alerts, {{200, "a"}, {300, "b"}, {400, "c"}}, true).lastHealthy.value().step, 200);
    }

    void aCheckpointBetweenTwoLoggedLossesIsNotCalledHealthy() {
        Series loss;
        for (Index step = 500; step <= 10'000; step += 500)
            loss.append(step, step == 10'000 ? 9 : 2);
        const Verdict verdict = verdictOn({}, alertsOf(&loss, nullptr), {{9400, "a"}, {9500, "b"}, {9900, "c"}}, false);
        QCOMPARE(verdict.lastHealthy.value().step, 9500);
    }

    void aLayerCountsOnlyWithAllItsElements() {
        LayerHistory history(RunFolder("/"));
        history.add(half(1, 9), {});
        QCOMPARE(history.upTo(5).incomplete, std::vector<std::string>{"a"});
        history.add({.step = 1, .layers = {"a"}, .totals = {8}, .elements = {4}, .weightSquares = {16}}, {});
        history.add(half(2, 1), {});
        const RunLayersReply reply = history.upTo(5);
        QCOMPARE(reply.step, 1);
        QCOMPARE(reply.layers.at(0).weightNorm, 5);
        QVERIFY(!reply.layers.at(0).updateNorm && !reply.layers.at(0).expAvgMin);
        history.add(half(1, 9), {});
        QVERIFY(history.upTo(1).layers.empty());
    }

    void anIndexTellsWhatTheEventsTell() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        const fs::path index = script.run.path() / "layers-index.json";
        LayersEvent sample{.totals = std::vector<Index>(400, 8), .elements = std::vector<Index>(400, 4)};
        for (int layer = 0; layer < 400; ++layer)
            sample.layers.push_back(fmt::format("a.long.name.that.fills.the.file.{}", layer));
        const auto train = [&](Index first, Index last, double squares) {
            script.record(0, {StartEvent{.step = first - 1, .tensors = sample.layers}});
            for (const int rank : {0, 1}) {
                std::string lines;
                for (sample.step = first; sample.step <= last; ++sample.step) {
                    sample.weightSquares.assign(400, sample.step % 50 == 0 ? 900 : squares);
                    sample.nonFiniteMoments = {sample.step == 70 || sample.step == 280 ? 1 : 0};
                    lines += formatEvent({script.attempt.number, secondsSinceEpoch(), sample});
                }
                const FileHandle file =
                    FileHandle::openToWrite(script.run.rankFile(script.attempt.number, rank, "layers.jsonl"));
                file.writeAt(file.stamp().size, lines);
            }
            script.recordSteps(first, last, [](Index) { return 1.0; });
        };
        const auto begin = [&](int number) {
            script.attempt = {.number = number, .ranks = 2, .started = secondsSinceEpoch(), .script = ScriptAttempt()};
            script.run.addAttempt(script.attempt);
            replaceFile(script.run.watchedFile(number), toText(toJson(WatchedScript{.ranks = 2})));
        };
        const auto read = [&] {
            RunHistory history(script.run.path());
            Task task;
            history.update(task);
            LayerIndex all;
            history.layers.store(all);
            return toText(Json::Array{toJson(all), toJson(alertsOf(history)), toJson(history.layers.upTo(3)),
                                      toJson(history.layers.changesFrom(50))});
        };
        begin(1);
        train(1, 300, 2);
        VERIFY_CONTAINS(read(), "at step 280");
        const std::string early = readFile(index);
        train(251, 260, 8);
        begin(2);
        train(256, 270, 18);
        const std::string indexed = read();
        QVERIFY(readFile(index) == early && indexed.find("at step 280") == std::string::npos);
        VERIFY_CONTAINS(indexed, "at step 70");
        replaceFile(index, early.substr(0, 1000));
        QVERIFY(read() == indexed);
        QVERIFY(read() == indexed);
        QCOMPARE(readLayerIndex(script.run).value().samples.size(), 260U);
    }

    void theFirstVersionOfAScriptsRunStillOpens() {
        const fs::path run = dataPath("runs/script-v1");
        const Json status = statusOfRun(run);
        QCOMPARE(status["state"].string(), "finished");
        QCOMPARE(status["ranks"].integer(), 2);
        const Json& alert = status["alerts"].array().at(0);
        QCOMPARE(alert["step"].integer(), 24);
        QCOMPARE(alert["layer"].string(), "blocks.2");
        const Json layers = runShardscope({"layers", run, "--json"}).json();
        QCOMPARE(layers["layers"].array().size(), 6U);
        QVERIFY(layers["incomplete"].array().empty());
    }
};

TEST_CLASS(TestAlerts)
#include "test_alerts.moc"
