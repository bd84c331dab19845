#pragma once

// Commands as data. Only command_line.cpp includes CLI11, which is slow to compile.

#include "engine/support/arithmetic.h"

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace shardscope {
struct Attachment;
}

namespace shardscope::cli {

struct Option {
    /// "--dp", or an upper-case name for a positional argument. Brackets, as in "[PATH]", make one optional.
    std::string name;
    /// A bool is a flag. A vector repeats. `std::optional<std::string>` is an option whose value may be left out.
    std::variant<bool*, std::string*, std::optional<std::string>*, std::vector<std::string>*, std::optional<int>*,
                 std::optional<Index>*, std::optional<double>*, Attachment*>
        value;
    std::string help;
    /// How the help text calls the value. Words joined by `|` are its choices, which the shells complete.
    std::string placeholder = {};

    bool isPositional() const { return !name.starts_with('-'); }
    bool isFlag() const { return std::holds_alternative<bool*>(value); }
    bool repeats() const { return std::holds_alternative<std::vector<std::string>*>(value); }
    std::string bareName() const { return name.starts_with('[') ? name.substr(1, name.size() - 2) : name; }
};

struct Command {
    std::string name;
    /// Empty for a command that only the program itself starts.
    std::string summary;
    /// These point into state that `run` owns.
    std::vector<Option> options;
    /// Returns the exit status.
    std::function<int()> run;
};

/// Parses the arguments, runs the command, and reports its errors. Without arguments it runs `gui`.
int runCommandLine(const std::vector<Command>& commands, int argc, char** argv);

} // namespace shardscope::cli
