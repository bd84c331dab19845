#include "app/cli/command.h"
#include "app/cli/terminal.h"
#include "engine/messages/checkpoint.h"
#include "engine/service/installation.h"
#include "engine/support/printable.h"
#include "engine/support/process.h"
#include "engine/support/ssh.h"
#include "engine/support/text.h"

#include <CLI/CLI.hpp>

namespace shardscope::cli {
namespace {

struct OptionBinder {
    CLI::App& app;
    const std::string& name;
    const std::string& help;

    CLI::Option* operator()(bool* flag) const { return app.add_flag(name, *flag, help); }
    CLI::Option* operator()(std::string* text) const { return app.add_option(name, *text, help); }
    CLI::Option* operator()(std::vector<std::string>* texts) const {
        return app.add_option(name, *texts, help)->allow_extra_args(!name.starts_with('-'));
    }
    CLI::Option* operator()(std::optional<std::string>* text) const { return assigning(text)->expected(0, 1); }
    CLI::Option* operator()(Attachment* attachment) const { return assigning(attachment); }
    CLI::Option* operator()(OverSsh) const { return app.add_option(name, help); }
    CLI::Option* operator()(Rest) const {
        const auto refuseWord = [](const std::string& word) {
            refuse("put -- in front of the command, before '{}'", word);
        };
        return app.add_option_function<std::string>(name, refuseWord, help)->trigger_on_parse();
    }
    CLI::Option* operator()(const Action& action) const {
        return (action.takesValue ? app.add_option_function<std::string>(name, action.call, help)
                                  : app.add_flag_callback(
                                        name, [action] { action.call({}); }, help))
            ->trigger_on_parse();
    }
    template <class Value>
    CLI::Option* assigning(Value* value) const {
        return app.add_option_function<std::string>(name, [value](const std::string& given) { *value = given; }, help);
    }
    // The JSON parser reads it, so that 1e9 is an integer here as it is in a config, and 010 is not octal.
    template <class Number>
    CLI::Option* operator()(std::optional<Number>* number) const {
        const auto assign = [number, name = name](const std::string& given) {
            try {
                const std::optional<Index> digits = parseIndex(given);
                *number = fromJson<Number>(digits ? Json(*digits) : parseJson(given, name));
            } catch (const Error&) {
                refuse("{} takes {}, not '{}'", name, std::is_integral_v<Number> ? "an integer" : "a number", given);
            }
        };
        return app.add_option_function<std::string>(name, assign, help)->type_name("N");
    }
};

void addCommand(CLI::App& program, const Command& command) {
    CLI::App& app = *program.add_subcommand(command.name, command.summary);
    app.group(command.summary.empty() ? "" : "Commands");
    for (const Option& option : command.options) {
        const std::string name = option.bareName();
        CLI::Option* bound = std::visit(OptionBinder{app, name, option.help}, option.value);
        if (option.isPositional())
            bound->required(!option.name.starts_with('['))->type_name("");
        if (!option.placeholder.empty())
            bound->type_name(option.placeholder);
    }
}

/// Returns the command's option of that kind, if the first word names a command that has one.
template <class Kind>
const Kind* optionOfKind(const std::vector<Command>& commands, const std::vector<std::string>& words) {
    for (const Command& command : commands)
        for (const Option& option : command.options)
            if (!words.empty() && command.name == words[0] && std::holds_alternative<Kind>(option.value))
                return &std::get<Kind>(option.value);
    return nullptr;
}

void runElsewhereIfAsked(std::vector<std::string> words) {
    const auto end = std::ranges::find(words, "--");
    const auto flag = std::find_if(
        words.begin(), end, [](const std::string& word) { return word == "--host" || word.starts_with("--host="); });
    if (flag == end || (*flag == "--host" && flag + 1 == end))
        return;
    const bool isJoined = *flag != "--host";
    const std::string host = isJoined ? flag->substr(flag->find('=') + 1) : *(flag + 1);
    words.erase(flag, flag + (isJoined ? 1 : 2));
    becomeProgram(shardscopeOn(host, words));
}

int parseAndRun(const std::vector<Command>& commands, int argc, char** argv) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (optionOfKind<OverSsh>(commands, words))
        runElsewhereIfAsked(words);
    // CLI11 would take an argument such as "[1,2]" apart, so it never sees the user's command.
    if (const auto end = std::ranges::find(words, "--"); end != words.end())
        if (const Rest* rest = optionOfKind<Rest>(commands, words)) {
            rest->words->assign(end + 1, words.end());
            argc = 1 + static_cast<int>(end - words.begin());
        }
    CLI::App program("Inspect, reshape and train sharded checkpoints.", "shardscope");
    program.set_version_flag("--version", std::function([] { return printable(describeInstallation(), true); }),
                             "Print the version and what is built in, and exit");
    program.require_subcommand(0, 1);
    for (const Command& command : commands)
        addCommand(program, command);
    try {
        program.parse(argc, argv);
    } catch (const CLI::Success& request) {
        return program.exit(request);
    } catch (const CLI::ParseError& error) {
        refuseInLines({error.what(), "Run with --help for the commands and their options."});
    }
    const std::string chosen =
        program.get_subcommands().empty() ? "gui" : program.get_subcommands().front()->get_name();
    const auto command = std::ranges::find(commands, chosen, &Command::name);
    if (command == commands.end())
        refuseInLines(split(program.help(), '\n'));
    return command->run();
}

} // namespace

int runCommandLine(const std::vector<Command>& commands, int argc, char** argv) {
    try {
        const int status = parseAndRun(commands, argc, argv);
        if (std::fflush(stdout) != 0)
            fail("cannot write to standard output: {}", std::strerror(errno));
        return status;
    } catch (const std::exception& error) {
        printError(error);
        return exitStatusOf(error);
    }
}

} // namespace shardscope::cli
