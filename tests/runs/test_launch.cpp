#include "engine/runs/launchers/mpirun.h"
// These tests run the training commands with real ranks.

#include "engine/runs/folder/rank_reporter.h"
#include "engine/runs/watch/history.h"
#include "engine/support/text.h"
#include "tests/fixtures/run_fixtures.h"

#include <csignal>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::chrono_literals;

#define VERIFY_SUCCEEDS(outcome)                                                                                       \
    do {                                                                                                               \
        const Outcome& result = (outcome);                                                                             \
        QVERIFY2(result.status == 0, (result.output + result.errors).c_str());                                         \
    } while (false)

class TestLaunch : public QObject {
    Q_OBJECT

    std::unique_ptr<Scratch> m_scratch;
    std::unique_ptr<RunGuard> m_guard;
    fs::path m_run;
    std::string m_config;

    Outcome train(std::vector<std::string> words) const {
        words.insert(words.begin(), {"train", m_config, "--out", m_run});
        return runShardscope(words);
    }

    /// The run trains in the background, on two ranks, for longer than any test.
    ChildProcess trainAtLength(const std::string& assignment = "seed=0") const {
        return ChildProcess({.arguments = {programPath(), "train", m_config, "--out", m_run, "--ranks", "2", "--set",
                                           "steps=1e6", "--set", assignment},
                             .output = *m_scratch / "output"});
    }

    bool reachesStep(Index step) const {
        return waitFor([&] { return statusOfRun(m_run)["step"].integer() >= step; });
    }

    ProcessId processOfRank(int rank) const {
        return readHeartbeat(RunFolder(m_run).heartbeatFile(1, rank)).value().process;
    }

    Index stepOfNewestCheckpoint() const { return runShardscope({"latest", m_run, "--json"}).json()["step"].integer(); }

private slots:
    void init() {
        m_scratch = std::make_unique<Scratch>();
        m_run = fs::canonical(m_scratch->path()) / "it's a $run";
        m_guard = std::make_unique<RunGuard>(m_run);
        m_config = writeTinyConfig(*m_scratch / "config.json");
    }

    void cleanup() { m_guard.reset(); }

    void stopsAtAStepAndResumesOnOtherRanks() {
        replaceFile(*m_scratch / "more.json", R"({"steps": 30, "save_interval": 5})");
        const Outcome first = train({*m_scratch / "more.json", "--ranks", "2", "--until", "12", "--set", "steps=24"});
        VERIFY_SUCCEEDS(first);
        VERIFY_CONTAINS(first.output, "step 12/24");
        const Json stopped = statusOfRun(m_run);
        QCOMPARE(stopped["state"].string(), "stopped");
        QCOMPARE(stopped["step"].integer(), 12);
        QCOMPARE(stopped["checkpoint"].string(), (m_run / "checkpoints/global_step12").string());

        VERIFY_CONTAINS(train({}).errors, "already holds a run, at step 12");
        VERIFY_CONTAINS(train({"--resume", "--set", "model.n_embd=32"}).errors, "is of another model");
        VERIFY_CONTAINS(train({"--resume", "--until", "12"}).errors, "would start after step 12 and end at step 12");

        fs::resize_file(m_run / "checkpoints/global_step12/zero_pp_rank_1_mp_rank_00_optim_states.pt", 100);
        const Outcome second = runShardscope({"train", "--out", m_run, "--resume", "--ranks", "3", "--json"});
        VERIFY_SUCCEEDS(second);
        VERIFY_CONTAINS(second.errors, "passing over step 12");
        QVERIFY(fs::exists(m_run / "attempts/2/superseded/global_step12"));
        const Json finished = second.json();
        QCOMPARE(finished["state"].string(), "finished");
        QCOMPARE(finished["step"].integer(), 24);
        QVERIFY(finished["val_loss"].number() < stopped["val_loss"].number());
        QVERIFY(finished["bytes_sent"].integer() > stopped["bytes_sent"].integer());
        QCOMPARE(RunFolder(m_run).lastAttempt().resumeStep, 10);
        QVERIFY(livingProcessesOf(m_run).empty());
    }

    void aDetachedRunSavesAndStopsOnRequest() {
        VERIFY_SUCCEEDS(train({"--ranks", "2", "--set", "steps=1e6", "--detach"}));
        QCOMPARE(statusOfRun(m_run)["state"].string(), "running");
        VERIFY_CONTAINS(train({"--resume"}).errors, "is still running");
        QVERIFY(reachesStep(3));
        const Outcome saved = runShardscope({"save", m_run});
        VERIFY_SUCCEEDS(saved);
        VERIFY_SUCCEEDS(runShardscope({"verify", std::string(trimmed(saved.output))}));
        QCOMPARE(statusOfRun(m_run)["state"].string(), "running");
        const Outcome stopped = runShardscope({"stop", m_run, "--json"});
        VERIFY_SUCCEEDS(stopped);
        QCOMPARE(stopped.json()["state"].string(), "stopped");
        QCOMPARE(stepOfNewestCheckpoint(), stopped.json()["step"].integer());
        QVERIFY(waitFor([&] { return livingProcessesOf(m_run).empty(); }, 10));
        VERIFY_SUCCEEDS(runShardscope({"stop", m_run}));
        QCOMPARE(runShardscope({"save", m_run}).status, 2);
    }

    void aSignalSavesAndStops_data() {
        QTest::addColumn<int>("number");
        QTest::newRow("SIGTERM") << SIGTERM;
        QTest::newRow("SIGKILL, which the ranks notice") << SIGKILL;
    }

    void aSignalSavesAndStops() {
        QFETCH(int, number);
        ChildProcess command = trainAtLength();
        QVERIFY(reachesStep(3));
        const std::vector<ProcessId> processes = livingProcessesOf(m_run);
        command.signal(number);
        QCOMPARE(command.waitFor(120s).value().succeeded(), number == SIGTERM);
        QVERIFY(waitFor([&] { return std::ranges::count(processes, Liveness::Alive, livenessOf) == 0; }));
        const Json status = statusOfRun(m_run);
        QCOMPARE(status["state"].string(), "stopped");
        QCOMPARE(stepOfNewestCheckpoint(), status["step"].integer());
    }

    void sigtermToEveryProcessSavesToo() {
        ChildProcess command = trainAtLength();
        QVERIFY(reachesStep(3));
        for (const ProcessId& process : descendantsOf(command.id()))
            signalProcess(process, SIGTERM);
        command.signal(SIGTERM);
        QVERIFY(command.waitFor(120s).value().succeeded());
        QCOMPARE(stepOfNewestCheckpoint(), statusOfRun(m_run)["step"].integer());
    }

    void aWrappedMessageOfOpenMpiIsRead() {
        const MpirunComplaint complaint = readComplaint(
            "prterun noticed that process rank 3 with PID 71 on node gpu-17 exited on\nsignal 9 (Killed).\n");
        QCOMPARE(complaint.killedRank, 3);
        QCOMPARE(complaint.signal, "9 (Killed)");
    }

    void aRankThatDiesOrStallsIsNamed_data() {
        QTest::addColumn<int>("number");
        QTest::addColumn<QString>("verdict");
        QTest::newRow("dies") << SIGKILL << "died";
        QTest::newRow("stalls") << SIGSTOP << "stalled";
    }

    void aRankThatDiesOrStallsIsNamed() {
        QFETCH(int, number);
        QFETCH(QString, verdict);
        ChildProcess command = trainAtLength("timeout_seconds=10");
        QVERIFY(reachesStep(3));
        VERIFY_SUCCEEDS(runShardscope({"save", m_run}));
        const std::vector<ProcessId> processes = livingProcessesOf(m_run);
        QVERIFY(signalProcess(processOfRank(1), number));
        QCOMPARE(command.waitFor(120s).value().code, 1);
        QCOMPARE(std::ranges::count(processes, Liveness::Alive, livenessOf), 0);
        const std::string output = readFile(*m_scratch / "output");
        VERIFY_CONTAINS(output, fmt::format("rank 1 on {} {}", hostName(), verdict.toStdString()));
        VERIFY_CONTAINS(output, "last collective");
        const Json status = statusOfRun(m_run);
        QCOMPARE(status["state"].string(), "failed");
        const Json::Array& ranks = status["rank_status"].array();
        QVERIFY(!ranks.at(0)["blamed"].boolean() && ranks.at(1)["blamed"].boolean());
        QVERIFY(ranks[0]["step"].integer() >= 3 && !ranks[0]["collective"].string().empty());
        QVERIFY(stepOfNewestCheckpoint() >= 3);
    }

    void aForcedStopEndsAStalledRun() {
        ChildProcess command = trainAtLength();
        QVERIFY(reachesStep(1));
        const std::vector<ProcessId> processes = livingProcessesOf(m_run);
        QVERIFY(signalProcess(processOfRank(0), SIGSTOP));
        VERIFY_CONTAINS(runShardscope({"stop", m_run, "--force"}).output, "stopped: killed on request");
        QVERIFY(command.waitFor(60s));
        QCOMPARE(std::ranges::count(processes, Liveness::Alive, livenessOf), 0);
    }

    void aWorkerThatCannotStartIsExplained() {
        const fs::path worker = *m_scratch / "worker";
        replaceFile(worker, "#!/bin/sh\necho 'libtorch.so: cannot open shared object file' >&2\nexit 127\n");
        fs::permissions(worker, fs::perms::owner_all);
        qputenv("SHARDSCOPE_WORKER", worker.c_str());
        const Outcome outcome = train({});
        qunsetenv("SHARDSCOPE_WORKER");
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "libtorch.so: cannot open");
        VERIFY_SUCCEEDS(train({"--dry-run"}));
    }

    void refusesBeforeItWritesAnything() {
        const auto refusalOf = [&](const std::vector<std::string>& words) {
            const Outcome outcome = train(words);
            if (outcome.status != 2 || fs::exists(m_run))
                fail("the run was not refused before it began: {}", outcome.errors);
            return outcome.errors;
        };
        VERIFY_CONTAINS(refusalOf({"--set", "optimizer.type=OneBitAdam"}), "Use stage 0, or stage 1 with OneBitAdam");
        VERIFY_CONTAINS(refusalOf({"--set", "data.train=absent.txt"}), "data.train: cannot open");
        VERIFY_CONTAINS(refusalOf({"--set", "steps"}), "KEY.PATH=VALUE");
        VERIFY_CONTAINS(refusalOf({"--ranks", "0"}), "ranks must be from 1");
        VERIFY_CONTAINS(refusalOf({"--ranks", "4"}), "Choose a batch that 4 divides");
        VERIFY_CONTAINS(refusalOf({"--device", "tpu"}), "auto, cpu, cuda");
        VERIFY_CONTAINS(refusalOf({"--resume"}), "holds no run to resume");
        VERIFY_CONTAINS(refusalOf({"--nodes", "2"}), "need --slurm");
        VERIFY_CONTAINS(refusalOf({"--set", "model.n_embd=65536", "--set", "model.n_layer=1000"}),
                        "each rank needs about");
        qputenv("CUDA_VISIBLE_DEVICES", "-1");
        const std::string noGpu = refusalOf({"--device", "cuda"});
        qunsetenv("CUDA_VISIBLE_DEVICES");
        VERIFY_CONTAINS(noGpu, "CUDA cannot be used: ");
        VERIFY_CONTAINS(train({"--dry-run"}).output, "Parameters  6,320");
        QVERIFY(!fs::exists(m_run));
    }

    void predictionsMatchWhatRanksMeasure_data() {
        QTest::addColumn<QString>("assignments");
        for (const char* assignments :
             {"zero_optimization.stage=1 bf16.enabled=true",
              "zero_optimization.reduce_bucket_size=2e4 gradient_accumulation_steps=3",
              "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0",
              "moe.num_experts=4 moe.ep_size=2",
              "zero_optimization.stage=0 optimizer.type=OneBitAdam optimizer.params.freeze_step=4",
              "zero_optimization.stage=1 optimizer.type=OneBitAdam optimizer.params.freeze_step=4"})
            QTest::newRow(assignments) << assignments;
    }

    void predictionsMatchWhatRanksMeasure() {
        QFETCH(QString, assignments);
        m_config =
            writeTinyConfig(*m_scratch / "config.json",
                            split("steps=6 diagnostics_interval=1 model.n_layer=3 model.n_embd=64 model.n_inner=256 " +
                                      assignments.toStdString(),
                                  ' '));
        const auto predicted =
            fromJson<Prediction>(train({"--ranks", "2", "--dry-run", "--json"}).json()["prediction"]);
        VERIFY_SUCCEEDS(train({"--ranks", "2"}));
        Task task;
        const RunReport report = reportOnRun(m_run, {}, task);
        const auto verifyNear = [](const char* what, double prediction, double measured, double tolerance) {
            QVERIFY2(std::abs(prediction - measured) <= tolerance * measured,
                     fmt::format("{}: predicted {}, measured {}", what, prediction, measured).c_str());
        };
        const std::vector<double>& sent = std::ranges::find(report.curves, "bytes_per_step", &Curve::name)->mean;
        verifyNear("bytes", predicted.bytesPerStep, sent[1], 0.01);
        verifyNear("last bytes", predicted.compressedBytesPerStep.value_or(predicted.bytesPerStep), sent.back(), 0.02);
        const MemoryEvent measured = report.ranks.at(0).memory.value();
        verifyNear("weights", predicted.memory.weights, measured.weights, 0.01);
        verifyNear("gradients", predicted.memory.gradients, measured.gradients, 0.01);
        verifyNear("optimizer", predicted.memory.optimizer, measured.optimizer, 0.01);
        Index peak = 0;
        for (const PhaseMemory& phase : measured.phases)
            peak = std::max(peak, phase.phase == "save" ? 0 : phase.bytes);
        verifyNear("peak", predicted.memory.peak, peak, 0.2);
    }

    void theDemoShowsItAll() {
        if (!fs::exists(programPath("shardscope-gui")))
            QSKIP("built without the window");
        qunsetenv("DISPLAY");
        qunsetenv("WAYLAND_DISPLAY");
        fs::create_directories(m_run / "reshaped");
        VERIFY_CONTAINS(runShardscope({"demo", "--out", m_run}).errors, "no demo made it");
        fs::remove(m_run / "reshaped");
        const Outcome outcome = runShardscope({"demo", "--out", m_run, "--steps", "15"}, 800);
        VERIFY_SUCCEEDS(outcome);
        QCOMPARE(runShardscope({"inspect", m_run / "reshaped", "--json"}).json()["topology"]["dp"].integer(), 3);
        VERIFY_SUCCEEDS(runShardscope({"diff", m_run / "merged.safetensors", m_run / "zero2", "--weights-only"}));
        for (const char* view : {"run", "compression", "shards", "reshape"}) {
            const fs::path picture = m_run / "pictures" / fmt::format("{}.png", view);
            VERIFY_CONTAINS(outcome.output, picture.string());
            QVERIFY(readFile(picture).starts_with("\x89PNG"));
        }
    }
};

TEST_CLASS(TestLaunch)
#include "test_launch.moc"
