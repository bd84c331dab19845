#include "app/cli/packaging_commands.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

constexpr auto opening = R"(.TH SHARDSCOPE 1 "" "Shardscope {}" "User Commands"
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

constexpr auto closing = R"(.SH EXIT STATUS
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

std::string roff(std::string_view text) {
    std::string escaped = "\\&";
    for (const char c : text)
        escaped += c == '\\' ? "\\e" : c == '-' ? "\\-" : c == '\'' ? "\\(aq" : std::string(1, c);
    return escaped;
}

std::string sectionOf(const Command& command) {
    std::string usage = command.name;
    std::string entries;
    for (const Option& option : command.options) {
        std::string value = option.placeholder;
        if (option.isPositional())
            usage += " " + option.name + (option.repeats() ? "..." : "");
        else if (value.empty() && !option.isFlag())
            value = option.repeats() || std::holds_alternative<std::string*>(option.value) ? "TEXT" : "N";
        entries += fmt::format(".TP\n\\fB{}\\fR{}\n{}.\n", roff(option.bareName()),
                               value.empty() ? "" : " \\fI" + roff(value) + "\\fR", roff(option.help));
    }
    return fmt::format(".SS {}\n{}.\n{}", roff(usage), roff(command.summary), entries);
}

} // namespace

Command manualCommand(const std::vector<Command>& commands) {
    return {"manual", "", {}, [&commands] {
                fmt::print(opening, programVersion());
                for (const Command& command : commands)
                    if (!command.summary.empty())
                        fmt::print("{}", sectionOf(command));
                fmt::print(closing);
                return 0;
            }};
}

} // namespace shardscope::cli
