#include "engine/runs/launchers/command.h"

#include "engine/support/process.h"
#include "engine/support/text.h"
#include "engine/support/topology.h"

#include <re2/re2.h>

#include <algorithm>
#include <map>

namespace shardscope {
namespace {

bool isShellText(const std::vector<std::string>& words) {
    return words.size() == 3 && words[1] == "-c" && RE2::FullMatch(words[0], "(.*/)?(ba|da|z)?sh");
}

/// The window hands its command to a shell as one text.
std::vector<std::string> plainWords(const std::vector<std::string>& words) {
    if (!isShellText(words))
        return words;
    std::string text = words[2];
    RE2::GlobalReplace(&text, R"((?m)(^|\s)#.*$)", " ");
    RE2::GlobalReplace(&text, R"((\s|\\\n|["'])+)", " ");
    return split(trimmed(text), ' ');
}

struct Launcher {
    std::string name;
    /// A flag's dashes are all "_" here, as torchrun takes either.
    std::map<std::string, std::string> flags;

    std::optional<std::string> value(std::initializer_list<const char*> spellings) const {
        for (const char* spelling : spellings)
            if (const auto found = flags.find(spelling); found != flags.end())
                return found->second;
        return std::nullopt;
    }
};

std::string launcherNamed(const std::string& word) {
    std::string name = fs::path(word).filename();
    if (name == "torch.distributed.run" || name == "torch.distributed.launch")
        return "torchrun";
    if (name == "mpiexec")
        return "mpirun";
    return RE2::FullMatch(name, "torchrun|deepspeed|accelerate|mpirun|srun") ? name : "";
}

/// Returns the launchers in front of the first script. The flags after that are the script's own.
std::vector<Launcher> launchersIn(const std::vector<std::string>& command) {
    const std::vector<std::string> words = plainWords(command);
    std::vector<Launcher> launchers;
    for (std::size_t at = 0; at < words.size(); ++at) {
        const std::string& word = words[at];
        if (std::string name = launcherNamed(word); !name.empty()) {
            launchers.push_back({std::move(name)});
        } else if (!launchers.empty() && (word.ends_with(".py") || word.ends_with(".sh") ||
                                          ((word == "-m" || word == "--module") &&
                                           (at + 1 == words.size() || launcherNamed(words[at + 1]).empty())))) {
            break;
        } else if (!launchers.empty() && word.starts_with('-')) {
            const std::size_t equals = word.find('=');
            std::string flag = word.substr(0, equals);
            std::ranges::replace(flag, '-', '_');
            launchers.back().flags.emplace(flag, equals != word.npos     ? word.substr(equals + 1)
                                                 : at + 1 < words.size() ? words[at + 1]
                                                                         : "");
        }
    }
    return launchers;
}

/// Returns 0 for a text that is no number, such as a shell's variable or torchrun's range of nodes.
Index countOr(const std::optional<std::string>& text, Index absent) {
    return text ? std::min<Index>(parseIndex(*text).value_or(0), maxRanks + 1) : absent;
}

Index ranksOf(const Launcher& launcher, int gpus) {
    if (launcher.name == "torchrun") {
        const std::optional<std::string> each = launcher.value({"__nproc_per_node"});
        return (each == "gpu" || each == "auto" ? gpus : countOr(each, 1)) * countOr(launcher.value({"__nnodes"}), 1);
    }
    if (launcher.name == "deepspeed") {
        // A host file or a filter of devices decides otherwise, and DeepSpeed reads /job/hostfile by itself.
        const bool hasHosts = launcher.value({"__hostfile", "_H"}) || fs::exists("/job/hostfile");
        if (launcher.value({"__include", "_i", "__exclude", "_e"}))
            return 0;
        return countOr(launcher.value({"__num_gpus", "__num_accelerators"}), hasHosts ? 0 : gpus) *
               countOr(launcher.value({"__num_nodes"}), hasHosts ? 0 : 1);
    }
    return countOr(launcher.value({"__num_processes", "_np", "__np", "_n", "__ntasks"}), 0);
}

} // namespace

std::optional<int> ranksOfCommand(const std::vector<std::string>& words, int gpus) {
    const std::vector<Launcher> launchers = launchersIn(words);
    // In `srun torchrun`, it is torchrun that counts.
    const Index ranks = launchers.empty() ? 0 : ranksOf(launchers.back(), gpus);
    return ranks >= 1 && ranks <= maxRanks ? std::optional(static_cast<int>(ranks)) : std::nullopt;
}

int visibleGpuCount() {
    if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES"))
        return *chosen == '\0' || *chosen == '-' ? 0 : static_cast<int>(split(chosen, ',').size());
    // A container has device files only for the GPUs that it was given.
    return static_cast<int>(std::ranges::count_if(fs::directory_iterator("/dev"), [](const fs::directory_entry& entry) {
        return RE2::FullMatch(entry.path().filename().string(), R"(nvidia\d+)");
    }));
}

bool staysOnItsNode(const std::vector<std::string>& words) {
    const std::vector<Launcher> launchers = launchersIn(words);
    return !launchers.empty() && (launchers.front().name == "torchrun" || launchers.front().name == "accelerate");
}

std::string shownCommand(const std::vector<std::string>& words) {
    constexpr std::string_view name =
        R"((?:[\w.-]*[_.-])?(?:token|secret|password|passwd|credentials?|apikey|key)(?:[_-]id)?)";
    static const RE2 assigned(
        fmt::format(R"((?i)((?:^|[\s'"]){0}=|(?:^|\s)--{0}\s+)('[^']*'|"[^"]*"|[^\s'"]+))", name));
    static const RE2 inAddress(R"((://[^/\s:@]*:)[^/\s@]+@)");
    std::vector<std::string> quoted;
    for (const std::string& word : words) {
        static const RE2 flag(R"([\w.-]+=)");
        re2::StringPiece value(word);
        const bool hasName = RE2::Consume(&value, flag) && !value.empty();
        quoted.push_back(hasName
                             ? word.substr(0, word.size() - value.size()) + shellQuoted({value.data(), value.size()})
                             : shellQuoted(word));
    }
    std::string text = validUtf8(isShellText(words) ? std::string(trimmed(words[2])) : join(quoted, " "));
    RE2::GlobalReplace(&text, assigned, R"(\1***)");
    RE2::GlobalReplace(&text, inAddress, R"(\1***@)");
    return text;
}

} // namespace shardscope
