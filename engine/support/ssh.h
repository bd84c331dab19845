#pragma once

// Another machine is reached through the user's own `ssh`. The login shell there may be of any kind, so what it reads
// holds no text of the user's.

#include <string>
#include <string_view>
#include <vector>

namespace shardscope {

/// Returns the command that runs a script of `sh` on the host. The script is one line without single quotes.
/// Refuses what is no host's name.
std::vector<std::string> sshCommand(const std::string& host, std::string_view script);

/// Returns the script that runs `shardscope` with these plain words, preferring the copy that the window installs.
std::string remoteProgramScript(std::string_view words);

/// Returns the command that gives `shardscope` on the host these arguments, byte for byte.
std::vector<std::string> shardscopeOn(const std::string& host, const std::vector<std::string>& arguments);
/// The hidden command `over-ssh` gets those arguments back from its one word.
std::vector<std::string> decodeArguments(std::string_view word);

} // namespace shardscope
