#pragma once

// objectStore() in store.h is the store itself.

#include <optional>
#include <string>

namespace shardscope::s3 {

/// Loads the module with AWS's library, and returns why not if that fails.
std::optional<std::string> loadModule();

} // namespace shardscope::s3
