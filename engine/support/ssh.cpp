#include "engine/support/ssh.h"

#include "engine/support/error.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {

std::vector<std::string> sshCommand(const std::string& host, std::string_view script) {
    if (!RE2::FullMatch(host, R"((\w[\w.@+-]*@)?[\w:][\w.:%+-]*)"))
        refuse("'{}' is not the name of a host", host);
    std::vector<std::string> words{"ssh", "-T"};
    // A silent link counts as dropped after 20 s. The user's forwardings and login command are for their own logins.
    for (const char* option :
         {"ServerAliveInterval=5", "ServerAliveCountMax=4", "ClearAllForwardings=yes", "RemoteCommand=none"})
        words.insert(words.end(), {"-o", option});
    words.insert(words.end(), {"--", host, "sh -c " + shellQuoted(script)});
    return words;
}

std::string remoteProgramScript(std::string_view words) {
    return fmt::format(R"(p="$HOME/.local/share/shardscope/program/shardscope"; )"
                       R"([ -x "$p" ] || p=shardscope; PATH="$PATH:$HOME/.local/bin"; exec "$p" {})",
                       words);
}

std::vector<std::string> shardscopeOn(const std::string& host, const std::vector<std::string>& arguments) {
    std::string word;
    for (const std::string& argument : arguments)
        for (const char byte : argument + '\0')
            word += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    return sshCommand(host, remoteProgramScript("over-ssh " + word));
}

std::vector<std::string> decodeArguments(std::string_view word) {
    std::vector<std::string> arguments(1);
    static const RE2 pattern("([0-9a-f]{2})");
    re2::StringPiece rest(word.data(), word.size());
    for (unsigned byte = 0; RE2::Consume(&rest, pattern, RE2::Hex(&byte));)
        if (byte == 0)
            arguments.emplace_back();
        else
            arguments.back() += static_cast<char>(byte);
    if (!rest.empty() || !arguments.back().empty())
        refuse("the arguments were cut short on their way here");
    arguments.pop_back();
    return arguments;
}

} // namespace shardscope
