// This test makes the packages and installs them with dpkg, on overlays of the system's folders that end with it. The
// checkout, the build folder and the PyTorch that they were built with are hidden meanwhile.

#include "engine/support/text.h"
#include "tests/fixtures/shell_steps.h"

#include <QRegularExpression>

using namespace shardscope;
using namespace shardscope::testing;

class TestPackages : public QObject {
    Q_OBJECT
    Scratch m_scratch;
    fs::path m_pythonPackages = m_scratch / "site-packages";
    std::string m_release;
    std::vector<std::unique_ptr<Mount>> m_mounts;

    void mount(std::vector<std::string> options, const fs::path& folder) {
        m_mounts.push_back(std::make_unique<Mount>(std::move(options), folder));
    }

    void overlay(const fs::path& folder) {
        const fs::path changes = m_scratch / "overlays" / folder.filename();
        fs::create_directories(changes / "upper");
        fs::create_directories(changes / "work");
        mount({"-t", "overlay", "-o",
               fmt::format("lowerdir={0},upperdir={1}/upper,workdir={1}/work", folder.string(), changes.string()),
               "none"},
              folder);
    }

    static Outcome install(const std::string& packages) {
        return shell(R"(for name in $1; do files+=("packages/$name"_*.deb); done
                        dpkg --no-triggers --log=/dev/null --install "${files[@]}")",
                     {packages});
    }

    /// The new Python environment has the packages in `packages`.
    static void makeEnvironment(const fs::path& folder, const fs::path& packages) {
        outputOf(
            R"(python3 -m venv --without-pip "$1"; site=$(echo "$1"/lib/*/site-packages); rmdir "$site"; ln -s "$2" "$site")",
            {folder, packages});
    }

    static Outcome trainWith(const std::string& variable) {
        return shell(R"(env "$1" shardscope train /usr/share/doc/shardscope/resources/examples/zero2.json --out run)",
                     {variable});
    }

private slots:
    void initTestCase() {
        fs::current_path(m_scratch.path());
        m_scratch.copy(checkpointCase("zero2-bf16-dp3"), "saves");
        qInfo("%s",
              outputOf(R"("$1/packaging/make-packages" "$2" packages)", {checkoutFolder(), buildFolder()}).c_str());
        const fs::path torch(trimmed(outputOf(R"("$1" --libtorch)", {programPath("shardscope-worker")})));
        m_release = QRegularExpression("libtorch: ([^,]+)")
                        .match(QString::fromStdString(runShardscope({"--version"}).output))
                        .captured(1)
                        .toStdString();

        mount({"--bind", "--read-only", torch.parent_path()}, m_pythonPackages);
        mount({"-t", "tmpfs", "none"}, m_scratch / "overlays");
        overlay("/usr");
        overlay("/var");
        for (const fs::path& folder : {torch, torch.parent_path() / "nvidia", buildFolder(), checkoutFolder()})
            if (fs::exists(folder))
                m_mounts.push_back(Mount::hide(folder));
        for (const char* name :
             {"SHARDSCOPE_TORCH_PYTHON", "SHARDSCOPE_CACHE", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "PYTHONPATH"})
            qunsetenv(name);
        qputenv("HOME", (m_scratch / "home").c_str());
        qputenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    }

    void cleanupTestCase() {
        while (!m_mounts.empty())
            m_mounts.pop_back();
    }

    void eachPackageDependsOnlyOnWhatItUses_data() {
        QTest::addColumn<QString>("package");
        QTest::addColumn<QString>("needed");
        QTest::addColumn<QString>("unwanted");
        QTest::newRow("cli") << "shardscope" << "libisal2" << "qt|mpi|cuda|nccl|torch|python";
        QTest::newRow("gui") << "shardscope-gui" << "libqcustomplot" << "mpi|cuda|nccl|torch|python";
        QTest::newRow("training") << "shardscope-training" << "libopenmpi3" << "qt|cuda|nccl|torch";
        QTest::newRow("engine") << "libshardscope-dev" << "libfmt-dev" << "qt|mpi|cuda|nccl|torch";
    }
    void eachPackageDependsOnlyOnWhatItUses() {
        QFETCH(QString, package);
        QFETCH(QString, needed);
        QFETCH(QString, unwanted);
        const std::string depends =
            outputOf(R"(dpkg-deb --field "packages/$1"_*.deb Depends)", {package.toStdString()});
        VERIFY_CONTAINS(depends, needed.toStdString());
        QVERIFY2(!QString::fromStdString(depends).contains(QRegularExpression(unwanted)), depends.c_str());
    }

    void theArchivesRunWhereTheyAreUnpacked() {
        outputOf("mkdir unpacked; for archive in packages/*.tar.gz; do tar -C unpacked -xf \"$archive\"; done");
        VERIFY_CONTAINS(outputOf("unpacked/*-linux-*/bin/shardscope --version"), "/bin/shardscope-gui\n");
        VERIFY_STATUS(shell("unpacked/*-portable-*/shardscope verify saves --deep"), 0);
        VERIFY_CONTAINS(outputOf("cat unpacked/*-portable-*/licenses/SOURCES"), "glibc 2.");
        VERIFY_CONTAINS(outputOf("cat unpacked/*-portable-*/licenses/copyright.libisal2"), "Intel");
    }

    void theCommandLineWorksAlone() {
        VERIFY_STATUS(install("shardscope"), 0);
        VERIFY_STATUS(shell("shardscope verify saves --deep"), 0);
        VERIFY_CONTAINS(outputOf("shardscope --version"), "training: not installed");
        QCOMPARE(outputOf("mandoc -T lint -W error /usr/share/man/man1/shardscope.1.gz"), "");
        VERIFY_CONTAINS(outputOf("mandoc -T html /usr/share/man/man1/shardscope.1.gz"), "zero-stage");
    }

    void fishAndZshFindTheirCompletions() {
        QCOMPARE(outputOf("fish -c 'complete -C \"shardscope reshape a b --format u\"' | cut -f1"), "universal\n");
        // Completion works only in an interactive shell, on a terminal.
        replaceFile("complete.zsh", R"(zmodload zsh/zpty
            zpty shell zsh -f
            zpty -w shell 'autoload compinit; compinit -u -D; echo RE""ADY'
            zpty -r shell line '*READY*'
            zpty -w shell $'shardscope resh\tsav\t out --form\tu\t\C-aecho GO""T \C-e E""ND'
            zpty -r shell line '*GOT*END*'
            print -r -- "$line")");
        VERIFY_CONTAINS(outputOf("timeout 60 zsh -f complete.zsh"),
                        "GOT shardscope reshape saves out --format universal END");
    }

    void theWindowHasItsDesktopEntryAndLicence() {
        VERIFY_STATUS(install("shardscope-gui"), 0);
        QCOMPARE(outputOf("desktop-file-validate /usr/share/applications/shardscope.desktop"), "");
        QVERIFY(fs::exists("/usr/share/icons/hicolor/scalable/apps/shardscope.svg"));
        VERIFY_CONTAINS(readFile("/usr/share/doc/shardscope-gui/copyright"), "General Public License");
    }

    void trainingSaysHowToGetLibtorch() {
        VERIFY_STATUS(install("shardscope-training"), 0);
        VERIFY_STATUS(shell("readelf --dynamic /usr/libexec/shardscope/* /usr/bin/shardscope* | grep PATH"), 1);
        const Outcome outcome = trainWith("SHARDSCOPE_TORCH_PYTHON=");
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, "pip install torch==" + m_release);
        QVERIFY(!fs::exists("run"));
        VERIFY_CONTAINS(outputOf("shardscope --version"), "libtorch: " + m_release + ", not found");
    }

    void trainingRefusesAnotherRelease() {
        outputOf(R"(mkdir -p other/torch/lib; cd other/torch; touch __init__.py lib/libtorch_cpu.so
                    echo "__version__ = '2.10.1+cpu'" >version.py)");
        makeEnvironment("old", m_scratch / "other");
        const Outcome outcome = trainWith("SHARDSCOPE_TORCH_PYTHON=old/bin/python");
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, "training needs PyTorch " + m_release);
        VERIFY_CONTAINS(outcome.errors, "is PyTorch 2.10.1 for CPUs");
    }

    void aWorkerForGpusRefusesAPyTorchForCpus() {
        if (outputOf("shardscope --version").find("CUDA: no") != std::string::npos)
            QSKIP("built without CUDA");
        replaceFile("other/torch/version.py",
                    fmt::format("__version__ = '{}+cpu'\ncuda: Optional[str] = None\n", m_release));
        const Outcome outcome = trainWith("SHARDSCOPE_TORCH_PYTHON=old/bin/python");
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, "is PyTorch " + m_release + " for CPUs");
    }

    void trainingFindsTheUsersLibtorch() {
        makeEnvironment("own", m_pythonPackages);
        const std::string own = m_scratch / "own";
        for (const std::string& variable :
             {"SHARDSCOPE_TORCH_PYTHON=" + own + "/bin/python", "PATH=" + own + "/bin:/usr/bin",
              "LD_LIBRARY_PATH=" + (m_pythonPackages / "torch/lib").string()}) {
            const fs::path found(trimmed(outputOf(R"(env "$1" shardscope-worker --libtorch)", {variable})));
            QVERIFY2(fs::equivalent(found, m_pythonPackages / "torch"), variable.c_str());
        }
    }

    void theDemoRuns() {
        makeEnvironment("home/.cache/shardscope/venv", m_pythonPackages);
        requireDemoRuns("shardscope", m_scratch / "demo");
    }

    void otherProjectsLinkTheEngine() {
        VERIFY_STATUS(install("libshardscope-dev"), 0);
        VERIFY_CONTAINS(outputOf("cmake -G Ninja -S /usr/share/doc/shardscope/examples -B examples"),
                        "libshardscope-training-dev");
        outputOf("cmake --build examples");
        const std::vector<std::string> first =
            split(split(outputOf("examples/tensor_norms saves merged.safetensors"), '\n')[0], ' ');
        const Json statistics =
            shell(R"(shardscope inspect merged.safetensors --stats --tensor "$1" --json)", {first.at(0)}).json();
        QCOMPARE(first.at(1), fmt::format("{:.6g}", statistics["tensors"].array().at(0)["summary"]["norm"].number()));
        VERIFY_STATUS(shell("ldd examples/tensor_norms | grep -E 'libtorch|libmpi|libQt'"), 1);
    }

    void otherProjectsTrainTheirOwnModules() {
        VERIFY_STATUS(install("libshardscope-training-dev"), 0);
        outputOf("cmake examples; cmake --build examples");
        VERIFY_CONTAINS(
            outputOf("OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl=self,vader OMPI_MCA_pml=ob1 "
                     "mpirun --allow-run-as-root -np 1 examples/own_module trained"),
            "step 300 loss 0.0");
        VERIFY_STATUS(shell("shardscope verify trained --deep"), 0);
    }
};

TEST_CLASS_WITH(TestPackages, runWithOwnMounts<TestPackages>)
#include "test_packages.moc"
