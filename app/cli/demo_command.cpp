#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/runs/config/examples.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <algorithm>
#include <array>

namespace shardscope::cli {
namespace {

using namespace std::chrono_literals;

struct DemoArguments {
    std::string out = "shardscope-demo";
    std::optional<Index> steps;
    bool noWindow = false;
};

/// A second run of the demo replaces only these entries, and only if its mark is in the folder.
constexpr std::array products{"examples", "zero2", "onebit-adam", "reshaped", "merged.safetensors", "pictures"};
constexpr auto markName = ".shardscope-demo";

class Demo {
public:
    explicit Demo(const DemoArguments& arguments)
        : m_folder(fs::absolute(arguments.out)), m_steps(arguments.steps), m_shows(!arguments.noWindow) {}

    int run() {
        prepareFolder();
        heading("Train with ZeRO-2 on two ranks");
        const RunStatus zero = train("zero2");
        heading("Train the same model with 1-bit Adam");
        const RunStatus oneBit = train("onebit-adam");
        printLine();
        printTable({{"", "validation loss", "sent by a rank"},
                    {"ZeRO-2", fmt::format("{:.3f}", zero.valLoss.value_or(0)), formatBytes(zero.bytesSent)},
                    {"1-bit Adam", fmt::format("{:.3f}", oneBit.valLoss.value_or(0)), formatBytes(oneBit.bytesSent)}},
                   "lrr");
        convert(zero.checkpoint);
        return m_shows ? show(zero.checkpoint) : 0;
    }

private:
    void heading(std::string_view text) {
        ++m_part;
        printLine(fmt::format("{}{}. {}", m_part > 1 ? "\n" : "", m_part, text));
    }

    static void echo(const std::vector<std::string>& words) {
        std::string line = "$ shardscope";
        for (const std::string& word : words)
            line += " " + shellQuoted(word);
        printLine(line);
        std::fflush(stdout);
    }

    static std::string shown(const fs::path& path) {
        const std::string relative = fs::proximate(path).string();
        return relative.starts_with("..") || relative.starts_with('-') ? path.string() : relative;
    }

    void prepareFolder() const {
        for (const char* name : products) {
            const fs::path path = m_folder / name;
            if (fs::exists(path) && !fs::exists(m_folder / markName))
                refuse("{} exists, and no demo made it; choose another folder with --out", path.string());
            if (const RunFolder run(path); run.attemptCount() > 1)
                refuse("the run in {} was resumed since the demo made it; remove it, or choose another --out",
                       path.string());
        }
        for (const char* name : products)
            fs::remove_all(m_folder / name);
        unpackExamples(m_folder / "examples");
        replaceFile(m_folder / markName, "");
    }

    RunStatus train(const std::string& name) const {
        RunSpec spec{
            .out = shown(m_folder / name), .configs = {shown(m_folder / "examples" / (name + ".json"))}, .ranks = 2};
        std::vector<std::string> words{"train", spec.configs[0], "--out", spec.out, "--ranks", "2"};
        if (m_steps) {
            spec.set = {fmt::format("steps={}", *m_steps),
                        fmt::format("scheduler.params.warmup_num_steps={}", std::max<Index>(2, *m_steps / 10))};
            if (name == "onebit-adam")
                spec.set.push_back(fmt::format("optimizer.params.freeze_step={}", std::max<Index>(2, *m_steps / 3)));
        }
        for (const std::string& assignment : spec.set)
            words.insert(words.end(), {"--set", assignment});
        echo(words);
        RunStatus status = trainInForeground(spec, planRun(spec));
        if (status.state == RunState::Failed)
            failInLines(split(status.message, '\n'));
        if (status.state == RunState::Stopped)
            throw Error(Error::Kind::Cancelled, "the demo was stopped");
        return status;
    }

    void convert(const std::string& checkpoint) {
        const std::string reshaped = shown(m_folder / "reshaped");
        const std::string merged = shown(m_folder / "merged.safetensors");
        const auto summarize = [](const ConversionReply& reply) {
            printLine(
                fmt::format("Wrote {}, {}", counted(std::ssize(reply.files), "file"), formatBytes(reply.diskBytes)));
        };
        heading("Reshape the ZeRO checkpoint from two ranks to three");
        echo({"reshape", shown(checkpoint), reshaped, "--dp", "3"});
        summarize(perform(ReshapeRequest{.source = {checkpoint}, .destination = reshaped, .dp = 3}));
        echo({"diff", shown(checkpoint), reshaped});
        const DiffReply diff = perform(DiffRequest{.a = {checkpoint}, .b = {reshaped}});
        if (!diff.identical)
            fail("the reshaped checkpoint differs from its source");
        printLine(fmt::format("All {} are identical", counted(diff.elementsCompared, "element")));
        heading("Merge it into full tensors");
        echo({"merge", reshaped, merged});
        summarize(perform(MergeRequest{.source = {reshaped}, .destination = merged}));
    }

    int show(const std::string& checkpoint) {
        heading("Look at it");
        const fs::path oneBit = m_folder / "onebit-adam";
        const std::optional<fs::path> window = findSiblingProgram("shardscope-gui");
        if (!window) {
            printLine("Install the package shardscope-gui for the window; `shardscope inspect` and `status` tell the "
                      "same in text.");
            return 0;
        }
        if (hasDisplay()) {
            echo({"gui", shown(oneBit)});
            const ExitStatus exit = ChildProcess({.arguments = {*window, "--compare", m_folder / "zero2",
                                                                "--checkpoint", m_folder / "reshaped", oneBit}})
                                        .wait();
            if (exit.succeeded())
                return 0;
        }
        printLine("There is no display, so here are pictures of the views:");
        const std::vector<std::vector<std::string>> views{{"run", oneBit, "--compare", m_folder / "zero2"},
                                                          {"compression", oneBit},
                                                          {"shards", m_folder / "reshaped"},
                                                          {"partitions", m_folder / "reshaped"},
                                                          {"tensor", checkpoint},
                                                          {"optimizer", checkpoint},
                                                          {"reshape", checkpoint}};
        const auto pictureOf = [&](const std::vector<std::string>& view) {
            return m_folder / "pictures" / (view[0] + ".png");
        };
        fs::create_directories(m_folder / "pictures");
        parallelFor(std::ssize(views), [&](Index at, int) {
            const std::vector<std::string>& view = views[static_cast<std::size_t>(at)];
            ProcessOptions options{.arguments = {*window, "--screenshot", pictureOf(view), "--view"}};
            options.arguments.insert(options.arguments.end(), view.begin(), view.end());
            if (const CapturedOutput output = runAndCapture(options, 300s); !output.succeeded())
                fail("cannot draw the view '{}': {}", view[0], trimmed(output.text));
        });
        for (const std::vector<std::string>& view : views)
            printLine(pictureOf(view).string());
        return 0;
    }

    fs::path m_folder;
    std::optional<Index> m_steps;
    bool m_shows;
    int m_part = 0;
};

} // namespace

Command demoCommand() {
    const auto arguments = std::make_shared<DemoArguments>();
    return {"demo",
            "Train a small model, reshape and merge its checkpoint, and show it all",
            {{"--out", &arguments->out, "Where it all goes; by default ./shardscope-demo", "DIR"},
             {"--steps", &arguments->steps, "Make each of the two runs this long"},
             {"--no-window", &arguments->noWindow, "Only make the runs and checkpoints"}},
            [arguments] { return Demo(*arguments).run(); }};
}

} // namespace shardscope::cli
