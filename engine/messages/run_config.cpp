#include "engine/messages/run_config.h"

#include <fnmatch.h>

namespace shardscope {

bool NamePatterns::matches(const std::string& name) const {
    return std::ranges::any_of(
        patterns, [&](const std::string& pattern) { return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0; });
}

} // namespace shardscope
