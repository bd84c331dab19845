#include "app/cli/commands.h"
#include "engine/support/text.h"

#include <algorithm>
#include <memory>

namespace shardscope::cli {
namespace {

constexpr auto manPageOpening = R"(.TH SHARDSCOPE 1 "" "Shardscope {}" "User Commands"
.SH NAME
shardscope \- inspect, reshape and train sharded checkpoints
.SH SYNOPSIS
.B shardscope
.RI [ COMMAND ]
.RI [ ARGUMENTS ]
.br
.B shardscope
.BR \-\-help " | " \-\-version
.SH DESCRIPTION
Shardscope opens DeepSpeed, Megatron, PyTorch and safetensors checkpoints.
It checks, compares, merges and reshapes them, and launches and watches training runs.
Without a command it opens the window.
.PP
The path of a checkpoint may be its save folder, its tag folder, a Trainer's or run's folder above it, or one file in it.
Results go to standard output, and errors and progress to standard error.
.SH COMMANDS
)";

constexpr auto manPageClosing = R"(.SH EXIT STATUS
.TP
.B 0
All is well.
.TP
.B 1
A finding: damage, a difference, or a failed run.
.TP
.B 2
Wrong usage, or unreadable input.
.TP
.B 130
Interrupted.
.SH ENVIRONMENT
.TP
.B SHARDSCOPE_TORCH_PYTHON
The Python whose PyTorch supplies libtorch for training.
Without it, these are tried in turn: a PyTorch whose lib folder is on LD_LIBRARY_PATH, python3, and the environment
.I venv
in SHARDSCOPE_CACHE.
.TP
.B SHARDSCOPE_CACHE
By default
.IR \(ti/.cache/shardscope .
.TP
.B SHARDSCOPE_WORKER
Another program to start as the ranks of a run.
.SH FILES
.TP
.I \(ti/.local/state/shardscope/jobs
The merges and reshapes that the window started.
.SH SEE ALSO
The manual is installed with the program, as
.IR share/doc/shardscope/README.md .
)";

constexpr auto markdownOpening = R"(# Commands

This page lists every command with its arguments and options, as `shardscope COMMAND --help` does. The
[guides](../README.md#manual) show how to use them, and the [glossary](glossary.md) explains the terms.
The page is the output of `shardscope manual --markdown`, so do not edit it by hand.

Without a command, `shardscope` opens the window. Results go to standard output, and errors and progress go to standard
error. The exit status is 0 when all is well, 1 for a finding such as damage, a difference or a failed run, 2 for wrong
usage or unreadable input, and 130 after an interruption.

| Command | Purpose |
|---|---|
)";

/// The command's name and its positional arguments.
std::string usageOf(const Command& command) {
    std::string usage = command.name;
    for (const Option& option : command.options)
        if (option.isPositional())
            usage += " " + option.name + (option.repeats() ? "..." : "");
    return usage;
}

/// What stands for the option's value. It is empty if there is nothing to show.
std::string placeholderOf(const Option& option) {
    if (!option.placeholder.empty() || option.isPositional() || option.isFlag())
        return option.placeholder;
    return option.repeats() || std::holds_alternative<std::string*>(option.value) ? "TEXT" : "N";
}

std::string roff(std::string_view text) {
    std::string escaped = "\\&";
    for (const char c : text)
        escaped += c == '\\' ? "\\e" : c == '-' ? "\\-" : c == '\'' ? "\\(aq" : std::string(1, c);
    return escaped;
}

void printManPage(const std::vector<Command>& commands) {
    fmt::print(manPageOpening, programVersion());
    for (const Command& command : commands) {
        fmt::print(".SS {}\n{}.\n", roff(usageOf(command)), roff(command.summary));
        for (const Option& option : command.options) {
            const std::string value = placeholderOf(option);
            fmt::print(".TP\n\\fB{}\\fR{}\n{}.\n", roff(option.bareName()),
                       value.empty() ? "" : " \\fI" + roff(value) + "\\fR", roff(option.help));
        }
    }
    fmt::print(manPageClosing);
}

std::string markdown(std::string_view text) {
    return withBackslashes(text, "\\|*<[`");
}

void printMarkdown(const std::vector<Command>& commands) {
    fmt::print(markdownOpening);
    for (const Command& command : commands)
        fmt::print("| [`{0}`](#{0}) | {1} |\n", command.name, markdown(command.summary));
    for (const Command& command : commands) {
        fmt::print("\n## {}\n\n{}.\n\n```\nshardscope {}{}\n```\n", command.name, markdown(command.summary),
                   usageOf(command), std::ranges::all_of(command.options, &Option::isPositional) ? "" : " [OPTIONS]");
        if (!command.options.empty())
            fmt::print("\n| Argument | Meaning |\n|---|---|\n");
        for (const Option& option : command.options) {
            // A bar ends a table's cell even inside a code span, where nothing else is special.
            const std::string value = withBackslashes(placeholderOf(option), "|");
            fmt::print("| `{}{}` | {} |\n", option.bareName(), value.empty() ? "" : " " + value, markdown(option.help));
        }
    }
}

} // namespace

Command manualCommand(const std::vector<Command>& commands) {
    const auto asMarkdown = std::make_shared<bool>();
    return {"manual",
            "",
            {{"--markdown", asMarkdown.get(), "Print docs/commands.md instead of the man page"}},
            [asMarkdown, &commands] {
                (*asMarkdown ? printMarkdown : printManPage)(visibleIn(commands));
                return 0;
            }};
}

} // namespace shardscope::cli
