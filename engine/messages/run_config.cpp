#include "engine/messages/run_config.h"

#include <fnmatch.h>

namespace shardscope {

bool NamePatterns::matches(const std::string& name) const {
    return std::ranges::any_of(
        patterns, [&](const std::string& pattern) { return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0; });
}

std::size_t OptimizerConfig::groupOf(const std::string& parameter) const {
    const auto found =
        std::ranges::find_if(groups, [&](const GroupConfig& group) { return group.parameters.matches(parameter); });
    return found == groups.end() ? 0 : 1 + static_cast<std::size_t>(found - groups.begin());
}

} // namespace shardscope
