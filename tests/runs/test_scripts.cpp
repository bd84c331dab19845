// These tests start shell commands with `shardscope run`. Real training scripts are in tests/interop.

#include "engine/runs/launchers/command.h"
#include "engine/support/text.h"
#include "tests/fixtures/planting.h"
#include "tests/fixtures/run_fixtures.h"

#include <csignal>

using namespace shardscope;
using namespace shardscope::testing;

class TestScripts : public QObject {
    Q_OBJECT
    Scratch m_scratch;
    fs::path m_run;

    std::vector<std::string> shell(const std::string& script, std::vector<std::string> options = {}) const {
        options.insert(options.begin(), {"run", "--out", m_run, "--chdir", m_scratch.path()});
        options.insert(options.end(),
                       {"--", "sh", "-c", script, "sh", checkpointCase("zero2-bf16-dp3") / "global_step3"});
        return options;
    }

    std::string output() const { return runShardscope({"logs", m_run}).output; }

    /// The script prints one line, with the number of a process, when it is ready.
    ProcessId startAndGetProcess(const std::string& script, std::vector<std::string> options = {}) const {
        options.emplace_back("--detach");
        runShardscope(shell(script, options));
        waitFor([&] { return output().ends_with('\n'); });
        return identifyProcess(std::stoi(output()));
    }

    Json statusAtEnd() const {
        Json status;
        waitFor([&] { return !((status = statusOfRun(m_run))["state"] == "running"); }, 60);
        return status;
    }

private slots:
    void init() { m_run = m_scratch / fmt::format("{} 'run'", QTest::currentTestFunction()); }
    void cleanup() { runShardscope({"stop", "--force", m_run}); }

    void passesArgumentsAsTypedAndReportsTheExitStatus() {
        const std::vector<std::string> odd{"", "[1,2]", "--json", "--", "--host", "a b\n'\"$x\\", "é*", "++"};
        std::vector<std::string> words{"run", "--out", m_run, "--", "sh", "-c", R"(printf '<%s>' "$@"; exit 7)", "sh"};
        words.insert(words.end(), odd.begin(), odd.end());
        const Outcome outcome = runShardscope(words);
        QCOMPARE(outcome.status, 1);
        QVERIFY(outcome.output.starts_with("<" + join(odd, "><") + ">"));
        const Json status = statusOfRun(m_run);
        QCOMPARE(status["exit_status"].integer(), 7);
        VERIFY_CONTAINS(status["message"].string(), "exited with status 7");
        VERIFY_STATUS(runShardscope({"run", "--out", m_run, "true"}), 2);
        VERIFY_CONTAINS(runShardscope({"run", "--out", m_run, "--", "no-such-program"}).errors, "not on PATH");
    }

    void keepsSecretsFromOtherUsersAndRunsNoMovedFolder() {
        VERIFY_STATUS(
            runShardscope({"run", "--out", m_run, "--on-alert", "echo hunter2", "--", "env", "HF_TOKEN=hunter2", "true",
                           "--api-key", "hunter2", "https://me:hunter2@host/x", "--max_tokens=5"}),
            0);
        QCOMPARE(statusOfRun(m_run)["command"].string(),
                 "env HF_TOKEN=*** true --api-key *** https://me:***@host/x --max_tokens=5");
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(m_run))
            if (entry.is_regular_file() && readFile(entry).find("hunter2") != std::string::npos)
                QCOMPARE(entry.status().permissions(), fs::perms::owner_read | fs::perms::owner_write);
        VERIFY_STATUS(runShardscope({"run", "--out", m_run}), 0);
        VERIFY_CONTAINS(runShardscope({"run", "--out", m_scratch.copy(m_run)}).errors, "command: missing");
    }

    void showsAKilledCommandAsDeadAndEndsWhatItLeft() {
        const ProcessId stray = startAndGetProcess("setsid sleep 600 & echo $!; wait");
        QCOMPARE(statusOfRun(m_run)["activity"].string(), "running");
        VERIFY_CONTAINS(runShardscope({"save", m_run}).errors, "shardscope.watch");
        signalProcess(RunFolder(m_run).commandProcess(1).value(), SIGKILL);
        QCOMPARE(statusAtEnd()["exit_status"].integer(), 137);
        QVERIFY(waitFor([&] { return livenessOf(stray) == Liveness::Gone; }, 60));
    }

    void stopWaitsForAScriptThatSavesOnSigterm() {
        startAndGetProcess(R"(sh -c 'trap "sleep 0.5; echo saved; exit" TERM; echo $$; sleep 600 & wait'; exit 1)",
                           {"--restarts", "3"});
        const Json status = runShardscope({"stop", m_run, "--json"}).json();
        QCOMPARE(status["state"].string(), "stopped");
        QCOMPARE(status["attempt"].integer(), 1);
        VERIFY_CONTAINS(output(), "saved");
    }

    void theCommandOutlivesItsSupervisor() {
        const ProcessId script =
            startAndGetProcess("echo $$; until [ -e go ]; do sleep 0.05; done; echo on; sleep 600");
        signalProcess(RunFolder(m_run).supervisor(1).value(), SIGKILL);
        replaceFile(m_scratch / "go", "");
        QVERIFY(waitFor([&] { return output().ends_with("on\n"); }, 60));
        QCOMPARE(statusOfRun(m_run)["state"].string(), "running");
        QCOMPARE(runShardscope({"stop", "--force", m_run, "--json"}).json()["state"].string(), "stopped");
        QVERIFY(waitFor([&] { return livenessOf(script) == Liveness::Gone; }, 60));
    }

    void aLogThatCannotGrowDoesNotFailTheCommand() {
        std::vector<std::string> words = shell("head -c 3000000 /dev/zero && echo more");
        words.insert(words.begin(), {"sh", "-c", R"(ulimit -f 64; exec "$@" >/dev/null)", "sh", programPath()});
        QVERIFY(runAndCapture({.arguments = words}, std::chrono::minutes(2)).succeeded());
        QVERIFY(fs::file_size(RunFolder(m_run).outputFile(1)) <= 64 << 10);
    }

    void restartsFromTheNewestGoodCheckpointAndTellsOfIt() {
        const Outcome outcome = runShardscope(
            shell(R"(echo "got $SHARDSCOPE_RESUME"; [ -z "$SHARDSCOPE_RESUME" ] || exit 0
            mkdir saves; cp -r "$1" saves/global_step3; cp -r "$1" saves/global_step9; rm saves/global_step9/*rank_1_*; kill -TERM $$)",
                  {"--checkpoints", "saves", "--restarts", "2", "--on-alert", "echo $SHARDSCOPE_ALERT_CODE >>told"}));
        VERIFY_STATUS(outcome, 0);
        VERIFY_CONTAINS(outcome.output, "got \ngot " + (m_scratch / "saves/global_step3").string());
        VERIFY_CONTAINS(outcome.errors, "Restart 1 of 2, because the command was killed by signal 15");
        QCOMPARE(statusOfRun(m_run)["checkpoint"].string(), (m_scratch / "saves/global_step3").string());
        QCOMPARE(readFile(m_scratch / "told"), "failed\ndamaged_checkpoint\n");
    }

    void givesUpAfterItsRestarts() {
        VERIFY_STATUS(runShardscope(shell("exit 3", {"--restarts", "1"})), 1);
        QCOMPARE(statusOfRun(m_run)["attempt"].integer(), 2);
    }

    void reshapesOnlyForAnotherNumberOfRanks() {
        const fs::path saves = m_scratch.copy(checkpointCase("zero2-bf16-dp3"), "given");
        const auto got = [&] { return readFile(m_scratch / "got"); };
        for (const int ranks : {3, 5}) {
            VERIFY_STATUS(runShardscope(shell(R"(printf %s "$SHARDSCOPE_RESUME" >got)",
                                              {"--checkpoints", saves, "--ranks", std::to_string(ranks)})),
                          0);
            QCOMPARE(runShardscope({"inspect", got(), "--json"}).json()["topology"]["dp"].integer(), ranks);
            QCOMPARE(got() == saves / "global_step3", ranks == 3);
        }
        QVERIFY(runShardscope({"diff", saves, got()}).status == 0);
    }

    void goingBackPassesOverTheLaterCheckpointsUntilTheyAreSavedAgain() {
        const fs::path saves = m_scratch.copy(checkpointCase("zero2-bf16-dp3"), "back");
        fs::copy(saves / "global_step3", saves / "global_step4");
        restep(saves / "global_step4", 4);
        const auto resumed = [&](std::vector<std::string> options) {
            options.insert(options.end(), {"--checkpoints", saves});
            const Outcome outcome = runShardscope(shell(R"(printf %s "$SHARDSCOPE_RESUME" >got)", options));
            return outcome.status == 0 ? fs::path(readFile(m_scratch / "got")).filename().string() : outcome.errors;
        };
        QCOMPARE(resumed({}), "global_step4");
        QCOMPARE(resumed({"--resume", saves / "global_step3"}), "global_step3");
        QCOMPARE(resumed({}), "global_step3");
        fs::last_write_time(saves / "global_step4", fs::file_time_type::clock::now());
        QCOMPARE(resumed({}), "global_step4");
    }

    void goingBackNeedsAnotherPlaceForCopies() {
        const fs::path saves = m_scratch.copy(checkpointCase("zero2-bf16-dp3"), "rolled back");
        fs::copy(saves / "global_step3", saves / "global_step4");
        restep(saves / "global_step4", 4);
        VERIFY_STATUS(runShardscope(shell("true", {"--checkpoints", saves, "--copy-to", m_run / "first"})), 0);
        const Outcome refused = runShardscope(shell("true", {"--resume", saves / "global_step3"}));
        VERIFY_STATUS(refused, 2);
        VERIFY_CONTAINS(refused.errors, "would replace checkpoints such as " + (m_run / "first/global_step4").string());

        VERIFY_STATUS(runShardscope(shell("true", {"--resume", saves / "global_step3", "--copy-to", m_run / "second"})),
                      0);
        QCOMPARE(runShardscope({"latest", m_run / "second"}).output, (m_run / "second/global_step3\n").string());
    }

    void aRunThatLostItsCheckpointsKeepsTheirCopies() {
        const std::string save = R"(mkdir -p lost; cp -r "$1" lost/; date +%N >lost/global_step3/mark)";
        VERIFY_STATUS(runShardscope(shell(save, {"--checkpoints", "lost", "--copy-to", m_run / "copies"})), 0);
        const std::string mark = readFile(m_scratch / "lost/global_step3/mark");
        fs::remove_all(m_scratch / "lost");
        const Outcome again = runShardscope(shell(save));
        VERIFY_STATUS(again, 1);
        VERIFY_CONTAINS(again.errors, "global_step3 is kept");
        QCOMPARE(readFile(m_run / "copies/global_step3/mark"), mark);
    }

    void aCheckpointThatIsSavedOverIsCopiedAgain() {
        const fs::path later = m_scratch.copy(checkpointCase("zero2-bf16-dp3") / "global_step3", "later");
        restep(later, 4);
        const std::string script = R"(mkdir fixed; cp -r "$1" fixed/tag; chmod -R u+w fixed
            for tenth in $(seq 600); do [ -d again/tag ] || sleep 0.1; done; cp later/* fixed/tag/)";
        VERIFY_STATUS(runShardscope(shell(script, {"--checkpoints", "fixed", "--copy-to", m_scratch / "again"})), 0);
        QCOMPARE(runShardscope({"inspect", m_scratch / "again/tag", "--json"}).json()["step"].integer(), 4);
    }

    void aCopyHoldsWhatItsLinksLeadTo() {
        const std::string script = R"(mkdir linked tokenizer; echo words >tokenizer/vocabulary; cp -r "$1" linked/
            cd linked/global_step3; chmod u+w .; ln -s ../../tokenizer tokenizer; ln -s .. up; ln -s gone dangling)";
        VERIFY_STATUS(runShardscope(shell(script, {"--checkpoints", "linked", "--copy-to", m_run / "copies"})), 0);
        QCOMPARE(readFile(m_run / "copies/global_step3/tokenizer/vocabulary"), "words\n");
        QVERIFY(!fs::is_symlink(m_run / "copies/global_step3/tokenizer") &&
                !fs::exists(m_run / "copies/global_step3/up"));
    }

    void doesNotStartAnewOverDamagedCheckpoints() {
        for (const char* tag : {"global_step3", "global_step9"}) {
            const fs::path copy = m_run / "checkpoints" / tag;
            fs::create_directories(copy);
            fs::copy(checkpointCase("zero2-bf16-dp3") / "global_step3/mp_rank_00_model_states.pt", copy);
        }
        VERIFY_CONTAINS(runShardscope(shell("true")).errors, "none of the 2 checkpoints");
    }

    void readsTheRanksFromALaunchersWords() {
        for (const auto& [command, ranks] : std::initializer_list<std::pair<std::string, int>>{
                 {"torchrun train.py --nproc_per_node 9", 1},
                 {"python -m torch.distributed.run --nnodes=2 --nproc-per-node 4 -m my.module --nnodes 7", 8},
                 {"srun -n 2 /opt/bin/torchrun --nnodes 2 --nproc_per_node=gpu t.py", 16},
                 {"torchrun --nnodes 1:4 --nproc_per_node 8 t.py", 0},
                 {"deepspeed t.py", 8},
                 {"deepspeed --num_gpus=2 t.py", 2},
                 {"deepspeed --hostfile h t.py", 0},
                 {"env A=1 accelerate launch --num_processes 6 t.py", 6},
                 {"accelerate launch t.py", 0},
                 {"mpirun -np 3 python t.py", 3},
                 {"./train.sh -n 4", 0}}) {
            QCOMPARE(ranksOfCommand(split(command, ' '), 8).value_or(0), ranks);
            QCOMPARE(ranksOfCommand({"bash", "-c", "# mpirun -np 99\ncd x &&\\\n " + command}, 8).value_or(0), ranks);
        }
    }
};

TEST_CLASS(TestScripts)
#include "test_scripts.moc"
