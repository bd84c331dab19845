#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/serve_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/remote.h"
#include "views/common/theme.h"
#include "views/inspector/shard_map.h"

#include <QApplication>
#include <QDialog>
#include <QLineEdit>

#include <csignal>

#include <unistd.h>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

constexpr const char* sshd = "/usr/sbin/sshd";

void writeScript(const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    replaceFile(path, "#!/bin/sh\n" + text + '\n');
    fs::permissions(path, fs::perms::owner_all);
}

/// The host "cluster" is OpenSSH's real client and server, joined by pipes so that nothing listens on a port. Its key
/// has a passphrase, which a stand-in for the dialog gives.
class Cluster {
public:
    Cluster() : m_path(qgetenv("PATH")) {
        const std::string root = m_folder.path().string();
        fs::create_directories(home());
        for (const auto& [key, phrase] : {std::pair{"host", ""}, {"user", "open sesame"}})
            runAndCapture(
                {.arguments = {"ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", phrase, "-f", m_folder / key}},
                std::chrono::minutes(1));
        replaceFile(m_folder / "known", "cluster " + readFile(m_folder / "host.pub"));
        replaceFile(m_folder / "sshd_config",
                    fmt::format("HostKey \"{0}/host\"\nAuthorizedKeysFile \"{0}/user.pub\"\nStrictModes no\n"
                                "PasswordAuthentication no\nKbdInteractiveAuthentication no\nLogLevel QUIET\n"
                                "SetEnv \"HOME={0}/home\" PATH=/usr/bin:/bin\n",
                                root));
        writeScript(m_folder / "bin/link",
                    fmt::format("[ -e {0}/down ] || exec {1} -i -f {0}/sshd_config", shellQuoted(root), sshd));
        replaceFile(
            m_folder / "config",
            fmt::format(
                "ProxyCommand '{0}/bin/link'\nIdentityFile \"{0}/user\"\nIdentitiesOnly yes\nIdentityAgent none\n"
                "UserKnownHostsFile \"{0}/known\"\n",
                root));
        writeScript(m_folder / "bin/ssh", fmt::format("exec {} -F {}/config \"$@\"",
                                                      shellQuoted(findProgram("ssh")->string()), shellQuoted(root)));
        answerPromptsWith("open sesame");
        qputenv("PATH", QByteArray::fromStdString(root + "/bin:") + m_path);
    }
    ~Cluster() { qputenv("PATH", m_path); }

    fs::path home() const { return m_folder / "home"; }
    void answerPromptsWith(const std::string& answer) const {
        writeScript(m_folder / "bin/shardscope-gui",
                    fmt::format("echo \"$1\" >> {}; echo {}", shellQuoted((m_folder / "prompts").string()),
                                shellQuoted(answer)));
    }
    std::string prompts() const { return readFile(m_folder / "prompts"); }
    void install(const std::string& script) const { writeScript(home() / ".local/bin/shardscope", script); }
    void installOurs() const {
        install("echo 'Welcome to the cluster'; exec " + shellQuoted(programPath().string()) + " \"$@\"");
    }
    void setReachable(bool reachable) const {
        reachable ? void(fs::remove(m_folder / "down")) : replaceFile(m_folder / "down", "");
    }

private:
    Scratch m_folder;
    QByteArray m_path;
};

void waitForBanner(Driver& driver, const char* part) {
    driver.waitFor([&] { return driver.window.message().contains(part); }, part);
}

} // namespace

class TestRemote : public QObject {
    Q_OBJECT
    Scratch m_home;
    bool m_hasServer = false;

private slots:
    void initTestCase() {
        qputenv("XDG_STATE_HOME", m_home.path().c_str());
        qputenv("XDG_CONFIG_HOME", m_home.path().c_str());
        applyTheme(false);
        m_hasServer = fs::exists(sshd) && findProgram("ssh");
        // Only a server that runs as root wants this folder, which its service would make.
        if (m_hasServer && ::geteuid() == 0)
            fs::create_directories("/run/sshd");
    }

    void readsAddressesAsScpDoes() {
        for (const auto& [text, host, path] : {std::array{"me@login-1:/a:b", "me@login-1", "/a:b"},
                                               {"/a:b", "", "/a:b"},
                                               {"./a:b", "", "./a:b"},
                                               {"me@[fd00::1]:~/x", "me@fd00::1", "~/x"},
                                               {"login:", "login", ""}}) {
            const RemoteAddress address = RemoteAddress::parse(text);
            QCOMPARE(address.host, host);
            QCOMPARE(address.path, path);
            QCOMPARE(address.text(), text);
        }
        for (const char* host : {"-v", "a b", "a;b", "$(a)", "me@-v", "a\n"})
            VERIFY_CONTAINS(errorOf([&] { remoteServeCommand(host); }), "not the name of a host");
    }

    void asksForSecretsAndConsent() {
        const auto answer = [](const QString& prompt, const QString& keys) {
            QTimer::singleShot(0, [keys] {
                auto* secret = QApplication::activeModalWidget()->findChild<QLineEdit*>("secret");
                QCOMPARE(secret->echoMode(), QLineEdit::Password);
                QTest::keyClicks(secret, keys);
                QTest::keyClick(QApplication::activeModalWidget(), Qt::Key_Return);
            });
            return askForSsh(prompt);
        };
        QCOMPARE(answer("Verification code:", "123 456"), "123 456");
        QVERIFY(!answer("Are you sure you want to continue connecting (yes/no/[fingerprint])?", {}));
    }

    void theCommandLineRunsAScriptThereWithItsArgumentsAsTyped() {
        if (!m_hasServer)
            QSKIP("needs openssh-server");
        const Cluster cluster;
        cluster.installOurs();
        const std::string odd = "it's \"$HOME\" `id` !x\n\\ é \xff";
        const auto there = [](std::vector<std::string> words) {
            words.insert(words.begin() + 1, {"--host", "cluster"});
            words.insert(words.begin(),
                         {"env", "SSH_ASKPASS=shardscope-gui", "SSH_ASKPASS_REQUIRE=force", programPath()});
            return runAndCapture({.arguments = words}, std::chrono::minutes(2));
        };
        const std::string run = cluster.home() / "a run";
        const CapturedOutput failed =
            there({"run", "--out", run, "--", "sh", "-c", R"(printf %s "$1" >~/got; exit 5)", "sh", odd});
        QVERIFY2(failed.status.value().code == 1, failed.text.c_str());
        QCOMPARE(readFile(cluster.home() / "got"), odd);
        VERIFY_CONTAINS(there({"status", run}).text, "exited with status 5");
    }

    void copiesTheProgramThenBrowsesInspectsAndReshapes() {
        if (!m_hasServer)
            QSKIP("needs openssh-server");
        const Cluster cluster;
        const QString name = "it's a \"run\" $HOME";
        const fs::path save = cluster.home() / name.toStdString();
        fs::copy(checkpointCase("zero2-bf16-dp3"), save, fs::copy_options::recursive);
        Driver driver;
        driver.type("path", "cluster:~/" + name + '\n');
        waitForBanner(driver, "has no Shardscope");
        VERIFY_CONTAINS(cluster.prompts(), "passphrase");
        driver.clickButton("Copy It There");
        driver.waitFor([&] { return driver.selection().hasCheckpoint(); }, "the checkpoint");
        driver.settle();
        QCOMPARE(driver.find<ShardMap>("shard_map")->rows().rows.size(), 3U);
        QVERIFY(driver.window.windowTitle().startsWith("cluster:"));

        driver.click("tab_reshape");
        driver.type("destination", "cluster:" + qt(save.string()) + " 2");
        driver.click("run");
        driver.waitFor([&] { return driver.window.workspace().jobs().runningCount() == 0; }, "the job");
        QVERIFY(fs::exists(cluster.home() / ".local/state/shardscope/jobs"));
        QCOMPARE(runShardscope({"diff", save, save.string() + " 2"}).status, 0);

        QTimer::singleShot(0, [&] {
            driver.settle();
            driver.clickRow("entries", " 2/", true);
            QCOMPARE(driver.rowsOf("entries"), "global_step3/\nlatest\n");
            QTest::mouseClick(driver.find<QWidget>("choose"), Qt::LeftButton);
        });
        driver.press("Ctrl+O");
        QCOMPARE(driver.selection().summary().topology.dp, 4);
    }

    void aJobGoesOnWhileTheLinkIsDown() {
        if (!m_hasServer)
            QSKIP("needs openssh-server");
        const Cluster cluster;
        cluster.installOurs();
        writeZeros(cluster.home() / "large.safetensors", {1 << 14, 1 << 14});
        Driver driver;
        driver.window.workspace().openAddress("cluster:~/large.safetensors", "reshape");
        driver.settle();
        driver.click("run");
        // The job is held still, so that it is sure to be unfinished when the link goes.
        const fs::path folder = fs::directory_iterator(cluster.home() / ".local/state/shardscope/jobs")->path();
        const auto job = fromJson<ProcessId>(parseJson(readFile(folder / "process.json"), "process.json"));
        QVERIFY(signalProcess(job, SIGSTOP));
        const auto resume = qScopeGuard([&] { signalProcess(job, SIGCONT); });
        cluster.setReachable(false);
        ::kill(static_cast<pid_t>(driver.window.workspace().backend().processId()), SIGKILL);
        waitForBanner(driver, "dropped");
        QVERIFY(signalProcess(job, SIGCONT));
        driver.waitFor([&] { return fs::exists(cluster.home() / "large-merged.safetensors"); }, "the result");
        waitForBanner(driver, "dropped");

        cluster.setReachable(true);
        driver.waitFor([&] { return driver.textIn("job").find("Wrote 1.00 GiB") != std::string::npos; },
                       "the job's outcome");
        QCOMPARE(driver.window.message(), "");
    }

    void explainsOtherVersionsAndARefusedLogin() {
        if (!m_hasServer)
            QSKIP("needs openssh-server");
        const Cluster cluster;
        Driver driver;
        cluster.install(R"(echo '{"version":2,"type":"hello"}'; cat >/dev/null)");
        driver.window.workspace().connectTo("cluster");
        waitForBanner(driver, "protocol version 2");

        cluster.answerPromptsWith("wrong");
        driver.window.workspace().connectTo("cluster");
        waitForBanner(driver, "Permission denied");

        cluster.answerPromptsWith("open sesame");
        cluster.install(R"(echo '{"version":1,"type":"hello","body":{"program":"0.0.1"}}'; cat >/dev/null)");
        driver.window.workspace().connectTo("cluster");
        driver.waitFor([&] { return driver.textIn("link").find("has Shardscope 0.0.1") != std::string::npos; },
                       "the warning");
    }
};

TEST_CLASS_WITH(TestRemote, runTests<TestRemote, QApplication>)
#include "test_remote.moc"
