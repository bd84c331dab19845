#pragma once

// Commands are described as data, so that only command_line.cpp includes CLI11, which is slow to compile.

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

/// An option whose place among the others counts. It is called each time that it is given.
struct Action {
    std::function<void(const std::string&)> call;
    bool takesValue = true;
};

/// All words after "--" go here, untouched.
struct Rest {
    std::vector<std::string>* words;
};

/// With this option, the whole command runs on the host that it names.
struct OverSsh {};

struct Option {
    /// A name is a flag such as "--dp", or upper case for a positional argument, which "[PATH]" makes optional.
    std::string name;
    /// A bool is a flag. A vector repeats. `std::optional<std::string>` is an option whose value may be left out.
    std::variant<bool*, std::string*, std::optional<std::string>*, std::vector<std::string>*, std::optional<int>*,
                 std::optional<Index>*, std::optional<double>*, Attachment*, Action, Rest, OverSsh>
        value;
    std::string help;
    /// The help text shows this for the value. Words joined by `|` are choices, which the shells complete.
    std::string placeholder = {};

    bool isPositional() const { return !name.starts_with('-'); }
    bool isFlag() const {
        const Action* action = std::get_if<Action>(&value);
        return action ? !action->takesValue : std::holds_alternative<bool*>(value);
    }
    bool repeats() const {
        return std::holds_alternative<std::vector<std::string>*>(value) || std::holds_alternative<Rest>(value) ||
               std::holds_alternative<Action>(value);
    }
    std::string bareName() const { return name.starts_with('[') ? name.substr(1, name.size() - 2) : name; }
};

struct Command {
    std::string name;
    /// A command without a summary is hidden: only the program itself starts it.
    std::string summary;
    /// These point into state that `run` owns.
    std::vector<Option> options;
    std::function<int()> run;
};

inline std::vector<Command> visibleIn(std::vector<Command> commands) {
    std::erase_if(commands, [](const Command& command) { return command.summary.empty(); });
    return commands;
}

/// Parses the arguments, runs the command, and reports its errors. Without arguments it runs `gui`.
int runCommandLine(const std::vector<Command>& commands, int argc, char** argv);

} // namespace shardscope::cli
