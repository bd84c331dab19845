// These tests check what the program says of itself: its version, its man page, its manual and its completions.

#include "engine/support/text.h"
#include "tests/fixtures/shell_steps.h"

#include <QRegularExpression>

#include <map>
#include <set>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

/// The result is what bash would offer for the last word.
std::string completionsOf(std::vector<std::string> words) {
    words.insert(words.begin(), programPath());
    return outputOf(R"(source <("$1" completion bash)
                       COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
                       set +e
                       _shardscope shardscope "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
                       echo "${COMPREPLY[*]}")",
                    words);
}

std::vector<std::string> namesInHelp(const std::vector<std::string>& arguments, const char* pattern) {
    std::vector<std::string> names;
    const QString help = QString::fromStdString(runShardscope(arguments).output);
    for (const auto& match : QRegularExpression(pattern, QRegularExpression::MultilineOption).globalMatch(help))
        names.push_back(match.captured(1).toStdString());
    return names;
}

/// The lines of a Markdown file that lie outside its fenced blocks.
QStringList proseOf(const fs::path& page) {
    QStringList lines;
    bool fenced = false;
    for (const QString& line : QString::fromStdString(readFile(page)).split('\n'))
        if (line.trimmed().startsWith("```"))
            fenced = !fenced;
        else if (!fenced)
            lines << line;
    return lines;
}

/// The anchors that GitHub gives to the page's headings.
std::set<QString> anchorsOf(const fs::path& page) {
    static const QRegularExpression heading("^#+ (.*)");
    static const QRegularExpression punctuation(R"([^\w -])", QRegularExpression::UseUnicodePropertiesOption);
    std::set<QString> anchors;
    std::map<QString, int> uses;
    for (const QString& line : proseOf(page))
        if (const auto match = heading.match(line); match.hasMatch()) {
            const QString anchor = match.captured(1).toLower().remove(punctuation).replace(' ', '-');
            const int earlier = uses[anchor]++;
            anchors.insert(earlier == 0 ? anchor : anchor + '-' + QString::number(earlier));
        }
    return anchors;
}

/// The page's relative links whose file or anchor does not exist.
std::vector<std::string> brokenLinksIn(const fs::path& page) {
    static const QRegularExpression codeSpan("`[^`]*`");
    static const QRegularExpression link(R"(\]\((?!\w+:)(([^)#]*)#?([^)]*))\))");
    std::vector<std::string> broken;
    for (const auto& match : link.globalMatch(proseOf(page).join('\n').remove(codeSpan))) {
        const fs::path target =
            match.captured(2).isEmpty() ? page : page.parent_path() / match.captured(2).toStdString();
        const QString anchor = match.captured(3);
        if (!fs::exists(target) ||
            (!anchor.isEmpty() && !(target.extension() == ".md" && anchorsOf(target).contains(anchor))))
            broken.push_back(match.captured(1).toStdString());
    }
    return broken;
}

} // namespace

class TestSelfDescription : public QObject {
    Q_OBJECT

private slots:
    void versionTellsWhatIsBuiltIn() {
        const Outcome version = runShardscope({"--version"});
        VERIFY_STATUS(version, 0);
        QCOMPARE(split(version.output, '\n')[0], fmt::format("shardscope {}", programVersion()));
        QVERIFY(QString::fromStdString(version.output)
                    .contains(QRegularExpression("\nreads: .*megatron.*\nwrites: .*megatron.*deepspeed")));
        QVERIFY(QString::fromStdString(version.output)
                    .contains(QRegularExpression(R"(CPU kernels: (\w+) \(built for.* \1\b)")));
        if (fs::exists(programPath("shardscope-worker")))
            QVERIFY(QString::fromStdString(version.output)
                        .contains(QRegularExpression(R"(\nlibtorch: 2\.\d+.*, in /.*\nMPI: .*\d.*\nCUDA: .+)")));
    }

    void aProgramAloneNamesThePackagesThatItLacks() {
        const Scratch scratch;
        const std::string program = scratch.copy(programPath(), "shardscope");
        const std::string config = checkoutFolder() / "resources/examples/zero2.json";
        const auto alone = [&](std::vector<std::string> words) {
            words.insert(words.begin(), program);
            return shell(R"(PATH=/nowhere "$@")", words);
        };
        VERIFY_CONTAINS(alone({"--version"}).output, "window: not installed");
        VERIFY_CONTAINS(alone({"--version"}).output, "training: not installed");
        VERIFY_CONTAINS(alone({"gui", "--screenshot", scratch / "a.png"}).errors, "package shardscope-gui");
        for (const Outcome& outcome :
             {alone({"train", config, "--out", scratch / "run"}), alone({"demo", "--out", scratch / "demo"})}) {
            VERIFY_STATUS(outcome, 2);
            VERIFY_CONTAINS(outcome.errors, "package shardscope-training");
        }
    }

    void theManPageAndBashKnowAllThatHelpLists() {
        const std::string page =
            QString::fromStdString(runShardscope({"manual"}).output).remove("\\&").replace("\\-", "-").toStdString();
        const std::vector<std::string> commands = namesInHelp({"--help"}, R"(^  ([a-z]+) )");
        QVERIFY(commands.size() > 10);
        QCOMPARE(completionsOf({""}), join(commands, " ") + " --help --version\n");
        for (const std::string& command : commands) {
            const std::size_t start = page.find("\n.SS " + command);
            QVERIFY2(start != std::string::npos, command.c_str());
            const std::string section = page.substr(start, page.find("\n.S", start + 1) - start);
            std::vector<std::string> options = namesInHelp({command, "--help"}, R"(^  (--[a-z-]+))");
            for (const std::string& option : options)
                VERIFY_CONTAINS(section, "\\fB" + option + "\\fR");
            options.emplace_back("--help");
            QCOMPARE(completionsOf({command, "--"}), join(options, " ") + '\n');
        }
    }

    void theReferenceOfCommandsIsCurrent() {
        const Outcome printed = runShardscope({"manual", "--markdown"});
        VERIFY_STATUS(printed, 0);
        VERIFY_CONTAINS(printed.output, R"(| `--replicas stop\|first\|mean` |)");
        QVERIFY2(printed.output == readFile(checkoutFolder() / "docs/commands.md"),
                 "docs/commands.md is stale. Run: ./dev run manual --markdown > docs/commands.md");
    }

    void brokenLinksAreFound() {
        const Scratch scratch;
        replaceFile(scratch / "other.md", "# What `--force` does\n# Twice\n# Twice\n```sh\n# Comment\n```\n");
        replaceFile(scratch / "page.md", "# Top\n"
                                         "[a](#top) [b](other.md#what---force-does) [c](other.md#twice-1)\n"
                                         "[d](https://example.org/#x) `f[0](code)`\n"
                                         "[e](#bottom) ![f](absent.png) [g](other.md#comment)\n");
        QCOMPARE(join(brokenLinksIn(scratch / "page.md"), " "), "#bottom absent.png other.md#comment");
    }

    void everyLinkInTheManualResolves() {
        std::vector<fs::path> files(fs::directory_iterator(checkoutFolder()), {});
        for (const char* folder : {"app", "docs"})
            files.insert(files.end(), fs::recursive_directory_iterator(checkoutFolder() / folder), {});
        std::erase_if(files, [](const fs::path& file) { return file.extension() != ".md"; });
        QVERIFY(files.size() > 10);
        std::vector<std::string> broken;
        for (const fs::path& page : files)
            for (const std::string& link : brokenLinksIn(page))
                broken.push_back(fmt::format("{}: {}", page.string(), link));
        QVERIFY2(broken.empty(), join(broken, "\n").c_str());
    }

    void bashCompletesChoicesAndLeavesPathsToReadline() {
        QCOMPARE(completionsOf({"resh"}), "reshape\n");
        QCOMPARE(completionsOf({"reshape", "a", "b", "--format", "d"}), "deepspeed dcp dcp-safetensors\n");
        QCOMPARE(completionsOf({"merge", "a", "--force", "--dt"}), "--dtype\n");
        QCOMPARE(completionsOf({"completion", "z"}), "zsh\n");
        QCOMPARE(completionsOf({"merge", "--rules", ""}), "\n");
        VERIFY_STATUS(runShardscope({"completion", "csh"}), 2);
    }
};

TEST_CLASS(TestSelfDescription)
#include "test_self_description.moc"
