#include "app/cli/commands.h"
#include "app/cli/edit_options.h"
#include "app/cli/terminal.h"
#include "engine/service/serve/server.h"
#include "engine/support/process.h"

#include <unistd.h>

#include <algorithm>

namespace shardscope::cli {
namespace {

struct GuiArguments {
    std::string path;
    std::string view;
    std::string screenshot;
    std::string theme;
    std::string size;
    std::vector<std::string> compare;
    CheckpointRef edited;
};

int openWindow(const GuiArguments& arguments) {
    if (arguments.screenshot.empty() && !hasDisplay()) {
        printNotice("there is no display for the window. `gui PATH --screenshot FILE.png` needs none, nor do the "
                    "other commands.");
        becomeProgram({executablePath(), "--help"});
    }
    const std::optional<fs::path> program = findSiblingProgram("shardscope-gui");
    if (!program)
        refuse("the window is neither beside {} nor on PATH; install the package shardscope-gui",
               executablePath().string());
    std::vector<std::string> words{*program};
    for (const auto& [flag, value] : {std::pair{"--view=", arguments.view},
                                      {"--screenshot=", arguments.screenshot},
                                      {"--theme=", arguments.theme},
                                      {"--size=", arguments.size}})
        if (!value.empty())
            words.push_back(flag + value);
    for (const std::string& run : arguments.compare)
        words.push_back("--compare=" + run);
    if (!arguments.edited.edits.empty())
        words.push_back("--edits=" + toText(toJson(arguments.edited)));
    if (!arguments.path.empty())
        words.push_back(arguments.path.starts_with('-') ? "./" + arguments.path : arguments.path);
    becomeProgram(std::move(words));
}

} // namespace

bool hasDisplay() {
    return !environmentValue("DISPLAY").empty() || !environmentValue("WAYLAND_DISPLAY").empty();
}

Command guiCommand() {
    const auto arguments = std::make_shared<GuiArguments>();
    std::vector<Option> options{
        {"[PATH]", &arguments->path, "A checkpoint, a run, a folder of either, or a run's config; also as HOST:PATH"},
        {"--view", &arguments->view,
         "start, runs, new_run, new_script, run, health, timeline, compression, shards, partitions, tensor, optimizer, "
         "reshape, diff, steps, edit or jobs",
         "NAME"},
        {"--screenshot", &arguments->screenshot, "Save the window as PNG, PDF or SVG and exit; needs no display",
         "FILE"},
        {"--compare", &arguments->compare, "A run to overlay, which may be repeated, or the other checkpoint of diff",
         "OTHER"},
        {"--size", &arguments->size, "The window's size, as in 1280x720", "WxH"},
        {"--theme", &arguments->theme, "The window's colours", "light|dark"}};
    std::ranges::move(editsFileOptions(arguments->edited), std::back_inserter(options));
    return {"gui", "Open the window on a checkpoint or a run", std::move(options),
            [arguments] { return openWindow(*arguments); }};
}

Command serveCommand() {
    return {"serve", "Answer the window's requests on standard input and output", {}, [] {
                serve(servedOperations(), STDIN_FILENO, STDOUT_FILENO);
                return 0;
            }};
}

} // namespace shardscope::cli
