#include "app/cli/commands.h"
#include "engine/support/text.h"

#include <algorithm>
#include <array>
#include <memory>

namespace shardscope::cli {
namespace {

using Commands = std::vector<Command>;

/// Returns the choices separated by spaces, or nothing if the option takes any value.
std::string choicesOf(const Option& option) {
    return option.placeholder.find('|') == std::string::npos ? "" : join(split(option.placeholder, '|'), " ");
}

bool takesPath(const Option& option) {
    return (option.isPositional() && choicesOf(option).empty()) ||
           std::ranges::any_of(std::array{"FILE", "DIR", "RUN", "[CHECKPOINT]"},
                               [&](const char* name) { return option.placeholder == name; });
}

std::string bashScript(const Commands& commands) {
    std::string names;
    std::string cases;
    for (const Command& command : commands) {
        names += command.name + " ";
        std::string flags;
        std::string arguments;
        for (const Option& option : command.options) {
            if (option.isPositional()) {
                arguments += choicesOf(option);
                continue;
            }
            flags += option.name + " ";
            if (!option.isFlag() && !takesPath(option))
                cases += fmt::format("        '{} {} '*) words='{}'; compopt +o default 2>/dev/null ;;\n", command.name,
                                     option.name, choicesOf(option));
        }
        cases += fmt::format("        '{} '*' -') words='{}--help' ;;\n", command.name, flags);
        if (!arguments.empty())
            cases += fmt::format("        '{} '*) words='{}' ;;\n", command.name, arguments);
    }
    // Where no word fits, `-o default` has readline complete a path, which it quotes correctly.
    return fmt::format(R"sh(_shardscope() {{
    local words=
    if ((COMP_CWORD == 1)); then
        words='{}--help --version'
    else
        case "${{COMP_WORDS[1]}} $3 ${{2:0:1}}" in
{}        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
}}
complete -o default -F _shardscope shardscope
)sh",
                       names, cases);
}

std::string zshSpecification(const Option& option) {
    const std::string choices = choicesOf(option);
    const std::string action = !choices.empty() ? "(" + choices + ")" : takesPath(option) ? "_files" : " ";
    const std::string repeat = option.repeats() ? "*" : "";
    if (option.isPositional())
        return fmt::format("{}:{}:{}", repeat, option.bareName(), action);
    const std::string flag = fmt::format("{}{}[{}]", repeat, option.name, withBackslashes(option.help, "\\[]:"));
    const bool mayLackValue = std::holds_alternative<std::optional<std::string>*>(option.value);
    return option.isFlag() ? flag : fmt::format("{}{}value:{}", flag, mayLackValue ? "::" : ":", action);
}

std::string zshScript(const Commands& commands) {
    std::string names;
    std::string cases;
    for (const Command& command : commands) {
        names += "\n    " + shellQuoted(command.name + ":" + command.summary);
        cases += fmt::format("{}) _arguments '--help[List the options]'", command.name);
        for (const Option& option : command.options)
            cases += " \\\n    " + shellQuoted(zshSpecification(option));
        cases += " ;;\n";
    }
    return fmt::format(R"sh(#compdef shardscope
local -a subcommands=({}
    '--help:List the commands' '--version:Print the version and what is built in')
if ((CURRENT == 2)); then
    _describe command subcommands
    return
fi
shift words
((CURRENT--))
case $words[1] in
{}esac
)sh",
                       names, cases);
}

std::string fishScript(const Commands& commands) {
    const auto quoted = [](std::string_view text) { return "'" + withBackslashes(text, "\\'") + "'"; };
    std::string script = "complete -c shardscope -l help -d 'List the commands or options'\n"
                         "complete -c shardscope -n __fish_use_subcommand -l version -d 'Print the version'\n";
    for (const Command& command : commands) {
        script += fmt::format("complete -c shardscope -n __fish_use_subcommand -f -a {} -d {}\n", command.name,
                              quoted(command.summary));
        for (const Option& option : command.options) {
            if (option.isPositional() && takesPath(option))
                continue;
            script += fmt::format("complete -c shardscope -n '__fish_seen_subcommand_from {}'{}{} -d {}\n",
                                  command.name, option.isPositional() ? "" : " -l " + option.name.substr(2),
                                  option.isFlag()     ? ""
                                  : takesPath(option) ? " -r"
                                                      : " -x -a " + quoted(choicesOf(option)),
                                  quoted(option.help));
        }
    }
    return script;
}

} // namespace

std::string withBackslashes(std::string_view text, std::string_view special) {
    std::string result;
    for (const char c : text)
        result.append(special.find(c) == std::string_view::npos ? "" : "\\").push_back(c);
    return result;
}

Command completionCommand(const Commands& commands) {
    const auto shell = std::make_shared<std::string>();
    return {"completion",
            "Print the script that completes commands and options in a shell",
            {{"SHELL", shell.get(), "The shell", "bash|zsh|fish"}},
            [shell, &commands] {
                const auto script = *shell == "bash"   ? bashScript
                                    : *shell == "zsh"  ? zshScript
                                    : *shell == "fish" ? fishScript
                                                       : nullptr;
                if (script == nullptr)
                    refuse("the shell is bash, zsh or fish, not '{}'", *shell);
                fmt::print("{}", script(visibleIn(commands)));
                return 0;
            }};
}

} // namespace shardscope::cli
