// These tests train and convert across hosts and under Slurm. They need root to enter namespaces of their own, make a
// second host there and start Slurm's daemons, so nothing that they do can be reached from outside.

#include "engine/runs/folder/rank_reporter.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"
#include "tests/fixtures/conversions.h"
#include "tests/fixtures/run_fixtures.h"

#include <QTemporaryDir>

#include <sched.h>

#include <csignal>
#include <cstring>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::chrono_literals;

namespace {

std::string execute(const std::vector<std::string>& words) {
    const CapturedOutput output = runAndCapture({.arguments = words}, 120s);
    if (!output.status || !output.status->succeeded())
        fail("{} failed: {}", join(words, " "), output.text);
    return output.text;
}

/// Finds the process that Slurm started, from which this one descends.
std::optional<ProcessId> taskAbove(int pid) {
    const auto field = [](int of, const std::string& name) {
        const std::string line = execute({"grep", "^" + name, fmt::format("/proc/{}/status", of)});
        return std::string(trimmed(std::string_view(line).substr(name.size())));
    };
    const int parent = std::stoi(field(pid, "PPid:"));
    return parent <= 1                                        ? std::nullopt
           : field(parent, "Name:").starts_with("slurmstepd") ? identifyProcess(pid)
                                                              : taskAbove(parent);
}

} // namespace

class TestCluster : public QObject {
    Q_OBJECT

    Scratch m_scratch;
    /// Neither Slurm nor Open MPI takes a space in the paths of its own files.
    QTemporaryDir m_system;
    std::unique_ptr<ChildProcess> m_secondHost;
    std::vector<std::unique_ptr<ChildProcess>> m_daemons;
    std::unique_ptr<RunGuard> m_guard;
    fs::path m_run;
    std::string m_config;
    fs::path m_checkpoint;

    std::string systemFile(std::string_view name, std::string_view content = {}) const {
        const fs::path path = fs::path(m_system.path().toStdString()) / name;
        if (!content.empty())
            replaceFile(path, content);
        return path;
    }

    std::vector<std::string> enteringSecondHost(std::vector<std::string> words) const {
        words.insert(words.begin(), {"nsenter", "-t", std::to_string(m_secondHost->id().pid), "-n", "-u", "-m"});
        return words;
    }

    void onSecondHost(const std::string& command) const { execute(enteringSecondHost({"sh", "-ec", command})); }

    void startSlurm() {
        const std::string config = systemFile("slurm.conf", fmt::format(R"(ClusterName=test
SlurmctldHost=node-a
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
NodeName=node-a,node-b CPUs=4
PartitionName=open Nodes=node-a Default=YES State=UP
PartitionName=both Nodes=node-a,node-b State=UP
PartitionName=closed Nodes=node-a State=DOWN
)",
                                                                        m_system.path().toStdString()));
        qputenv("SLURM_CONF", config.c_str());
        for (const std::vector<std::string>& daemon : {{"/usr/sbin/slurmctld", "-D"},
                                                       {"/usr/sbin/slurmd", "-D"},
                                                       enteringSecondHost({"/usr/sbin/slurmd", "-D"})})
            m_daemons.push_back(
                std::make_unique<ChildProcess>(ProcessOptions{.arguments = daemon, .output = systemFile("slurm.log")}));
        if (!waitFor([] { return runAndCapture({.arguments = {"sinfo", "-ho%t", "-pboth"}}, 30s).text == "idle\n"; },
                     90))
            fail("Slurm did not come up:\n{}", readFile(systemFile("slurm.log")));
    }

    Outcome train(std::vector<std::string> words) const {
        words.insert(words.begin(), {"train", m_config, "--out", m_run});
        return runShardscope(words);
    }

    std::vector<std::string> reshaping(std::vector<std::string> words) const {
        words.insert(words.begin(), {"reshape", m_checkpoint, m_run, "--dp", "3", "--zero-stage", "3"});
        return words;
    }

    bool equalsWhatOneProcessWrites() const {
        const Contents shared = contentsOf(m_run);
        return runShardscope(reshaping({"--force"})).status == 0 && contentsOf(m_run) == shared;
    }

    Json statusWhen(const std::function<bool(const Json&)>& condition) const {
        Json status;
        if (!waitFor([&] { return condition(status = statusOfRun(m_run)) || status["state"] == "failed"; }))
            fail("waited in vain; the status is {}", toText(status));
        return status;
    }

    Json statusInAttempt(Index attempt) const {
        return statusWhen([&](const Json& now) { return now["attempt"] == attempt && now["activity"] == "training"; });
    }

private slots:
    void initTestCase() {
        m_config = writeTinyConfig(m_scratch / "config.json");
        m_checkpoint = writeLargeCheckpoint(m_scratch / "source");
        execute({"mount", "--make-rprivate", "/"});
        execute({"mount", "--bind", systemFile("hosts", "127.0.0.1 localhost\n10.77.0.1 node-a\n10.77.0.2 node-b\n"),
                 "/etc/hosts"});
        m_secondHost =
            std::make_unique<ChildProcess>(ProcessOptions{.arguments = {"unshare", "-n", "-u", "-m", "sleep", "900"}});
        const int pid = m_secondHost->id().pid;
        QVERIFY(waitFor([&] { return fs::read_symlink(fmt::format("/proc/{}/exe", pid)).filename() == "sleep"; }, 30));
        execute({"sh", "-ec",
                 fmt::format("hostname node-a; ip link set lo up; ip link add wire type veth peer name wire netns {};"
                             "ip address add 10.77.0.1/24 dev wire; ip link set wire up",
                             pid)});
        onSecondHost("hostname node-b; ip link set lo up; ip address add 10.77.0.2/24 dev wire; ip link set wire up");
        // This script stands in for ssh.
        const std::string agent =
            systemFile("agent", fmt::format("#!/bin/sh\nshift\nexec nsenter -t {} -n -u -m sh -c \"$*\"\n", pid));
        fs::permissions(agent, fs::perms::owner_all);
        qputenv("OMPI_MCA_plm_rsh_agent", agent.c_str());
    }

    void init() {
        m_run = m_scratch / fmt::format("{} 'run' 100%j", QTest::currentTestFunction());
        m_guard = std::make_unique<RunGuard>(m_run);
    }

    void cleanupTestCase() {
        m_guard.reset();
        for (const auto& daemon : m_daemons) {
            daemon->signal(SIGTERM);
            daemon->waitFor(10s);
        }
    }

    void reshapesOnTwoHosts() {
        const Outcome outcome =
            runShardscope(reshaping({"--hostfile", systemFile("both", "node-a slots=8\nnode-b slots=8\n"), "--json"}));
        QVERIFY2(outcome.status == 0, outcome.errors.c_str());
        QCOMPARE(outcome.json()["ranks"].integer(), 2);
        QVERIFY(equalsWhatOneProcessWrites());
    }

    void namesTheHostThatCannotSeeTheDestination() {
        const fs::path local = m_scratch / "local disk";
        fs::create_directory(local);
        onSecondHost("mount -t tmpfs own " + shellQuoted(local.string()));
        const Outcome outcome =
            runShardscope({"merge", m_checkpoint, local / "out.pt", "--hostfile", systemFile("both")});
        onSecondHost("umount " + shellQuoted(local.string()));
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "node-b cannot see");
        QVERIFY(fs::is_empty(local));
    }

    void namesTheRankBehindACutLinkAndResumesOnOneHost() {
        replaceFile(m_scratch / "my hosts", "node-a slots=1\r\nnode-b slots=1\r\n");
        const Outcome started = train(
            {"--hostfile", m_scratch / "my hosts", "--set", "steps=1e6", "--set", "timeout_seconds=20", "--detach"});
        QVERIFY2(started.status == 0, started.errors.c_str());
        const Json running = statusInAttempt(1);
        QCOMPARE(running["message"].string(), "");
        QCOMPARE(running["rank_status"].array().at(1)["host"].string(), "node-b");
        const Index saved = runShardscope({"save", m_run, "--json"}).json()["step"].integer();

        ProcessId remote = readHeartbeat(RunFolder(m_run).heartbeatFile(1, 1)).value().process;
        remote.host = hostName();
        onSecondHost("ip link set wire down");
        const Json failed = statusWhen([](const Json&) { return false; });
        VERIFY_CONTAINS(failed["message"].string(), "rank 1 on node-b became unreachable");
        const bool remoteEnded = waitFor([&] { return livenessOf(remote) == Liveness::Gone; }, 60);
        signalProcess(remote, SIGKILL);
        onSecondHost("ip link set wire up");
        QVERIFY(remoteEnded);

        const Outcome resumed = runShardscope(
            {"train", "--out", m_run, "--resume", "--ranks", "1", "--until", std::to_string(saved + 5), "--json"});
        QVERIFY2(resumed.status == 0, resumed.errors.c_str());
        QCOMPARE(resumed.json()["step"].integer(), saved + 5);
        QVERIFY(RunFolder(m_run).lastAttempt().resumeStep > 0);
    }

    void followsAJobToItsEnd() {
        startSlurm();
        const Outcome outcome = train({"--slurm", "--ranks", "2", "--time", "10"});
        QVERIFY2(outcome.status == 0, (outcome.output + outcome.errors).c_str());
        VERIFY_CONTAINS(outcome.output, "step 20/20");
        VERIFY_CONTAINS(outcome.output, "finished");
    }

    void reshapesInAJobOfItsOwn() {
        const Outcome outcome = runShardscope(reshaping({"--slurm", "--ranks", "3", "--time", "5"}));
        QVERIFY2(outcome.status == 0, outcome.errors.c_str());
        QVERIFY(equalsWhatOneProcessWrites());
        VERIFY_CONTAINS(runShardscope(reshaping({"--force", "--slurm", "--slurm-partition", "absent"})).errors,
                        "nvalid partition");
    }

    void reshapesInTheUsersJob() {
        std::vector<std::string> words = reshaping({"--slurm", "--ranks", "2"});
        words.insert(words.begin(), {"salloc", "--ntasks=4", programPath()});
        VERIFY_CONTAINS(execute(words), "on 2 ranks");
        QVERIFY(equalsWhatOneProcessWrites());
    }

    void anInterruptedReshapeLeavesTheQueue() {
        std::vector<std::string> words = reshaping({"--slurm", "--slurm-partition", "closed"});
        words.insert(words.begin(), programPath());
        ChildProcess starter({.arguments = words, .output = systemFile("reshape.log")});
        const auto queued = [] { return !execute({"squeue", "-h", "-p", "closed"}).empty(); };
        QVERIFY(waitFor(queued, 60));
        starter.signal(SIGINT);
        QCOMPARE(starter.wait().code, 130);
        QVERIFY(waitFor([&] { return !queued(); }, 60));
        QVERIFY(!fs::exists(m_run));
    }

    void requeuesAScriptWithItsCheckpointAndItsArguments() {
        const std::string odd = "a 'b' \"c\" $HOME %j\n#SBATCH --x\\";
        const std::string script = R"(printf %s "$1" >"$SHARDSCOPE_RUN/argument"; [ -z "$SHARDSCOPE_RESUME" ] || exit 0
                                      cp -r "$2"/global_step* "$SHARDSCOPE_CHECKPOINTS"; echo saved; sleep 600)";
        const std::string job =
            runShardscope({"run", "--out", m_run, "--slurm", "--cpus", "2", "--restarts", "1", "--detach", "--json",
                           "--", "sh", "-c", script, "sh", odd, checkpointCase("zero2-bf16-dp3")})
                .json()["slurm_job"]
                .string();
        QVERIFY(waitFor([&] { return runShardscope({"logs", m_run}).output == "saved\n"; }));
        QCOMPARE(readFile(m_run / "argument"), odd);
        execute({"scontrol", "requeue", job});
        QVERIFY(waitFor([&] { return statusOfRun(m_run)["state"] == "finished"; }));
        QCOMPARE(statusOfRun(m_run)["restarts"].integer(), 1);
    }

    void passesOnSlurmsRefusal() {
        const Outcome outcome = train({"--slurm", "--partition", "absent"});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "invalid partition");
    }

    void cancelsAQueuedJob() {
        const Json queued = train({"--slurm", "--partition", "closed", "--detach", "--json"}).json();
        QCOMPARE(queued["activity"].string(), "queued");
        QCOMPARE(runShardscope({"stop", m_run, "--json"}).json()["state"].string(), "stopped");
        QCOMPARE(execute({"squeue", "-h", "-j", queued["slurm_job"].string()}), "");
    }

    void savesOnTwoNodesWhenPreempted_data() {
        QTest::addColumn<bool>("onlyTasks");
        QTest::newRow("every process of the step") << false;
        QTest::newRow("only its tasks, as with control groups") << true;
    }

    void savesOnTwoNodesWhenPreempted() {
        QFETCH(bool, onlyTasks);
        fs::remove_all(m_run);
        const std::string job = train({"--slurm", "--partition", "both", "--nodes", "2", "--ranks", "2", "--set",
                                       "steps=1e6", "--set", "save_interval=1e6", "--detach", "--json"})
                                    .json()["slurm_job"]
                                    .string();
        const Json running = statusInAttempt(1);
        QVERIFY2(running["state"] == "running", runShardscope({"logs", m_run}).output.c_str());
        QCOMPARE(running["rank_status"].array().at(1)["host"].string(), "node-b");
        const std::optional<ProcessId> task =
            taskAbove(readHeartbeat(RunFolder(m_run).heartbeatFile(1, 1)).value().process.pid);
        QVERIFY(task);
        if (onlyTasks)
            signalProcess(*task, SIGTERM);
        else
            execute({"scancel", "--signal=TERM", job}); // Slurm starts a grace time so.
        const Json ended = statusWhen([](const Json& now) { return !(now["state"] == "running"); });
        QVERIFY2(ended["state"] == "stopped", toText(ended).c_str());
        VERIFY_STATUS(runShardscope({"verify", ended["checkpoint"].string()}), 0);
        QVERIFY(ended["step"].integer() >= running["step"].integer());
        QVERIFY(readOutcome(RunFolder(m_run), 1).value().mayReturn);
    }

    void savesNearTheTimeLimitAndResumesOnRequeue() {
        const std::string job =
            train({"--slurm", "--ranks", "2", "--set", "steps=1e6", "--detach", "--json"}).json()["slurm_job"].string();
        const Index before = statusInAttempt(1)["step"].integer();
        // The script's --signal line has Slurm do this as the limit nears.
        execute({"scancel", "--batch", "--signal=USR1", job});
        QCOMPARE(statusInAttempt(2)["slurm_job"].string(), job);
        const Index resumed = RunFolder(m_run).lastAttempt().resumeStep;
        QVERIFY(resumed >= before);

        // This comes without a warning, as when another Slurm job takes the node.
        execute({"scontrol", "requeue", job});
        QVERIFY(waitFor([&] { return statusOfRun(m_run)["attempt"] == 3; }));
        QCOMPARE(statusInAttempt(3)["state"].string(), "running");
        QVERIFY(RunFolder(m_run).lastAttempt().resumeStep >= resumed);
        QCOMPARE(runShardscope({"stop", m_run, "--json"}).json()["state"].string(), "stopped");
        QVERIFY(waitFor([&] { return execute({"squeue", "-h", "-j", job}).empty(); }, 60));
    }
};

static int runInOwnNetwork(int argc, char** argv) {
    if (::unshare(CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWNS) != 0) {
        fmt::print("skipped: cannot make namespaces, which needs root: {}\n", std::strerror(errno));
        return 77;
    }
    return runTests<TestCluster>(argc, argv);
}

TEST_CLASS_WITH(TestCluster, runInOwnNetwork)
#include "test_cluster.moc"
