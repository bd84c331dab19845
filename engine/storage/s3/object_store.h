#pragma once

#include "engine/storage/s3/client.h"
#include "engine/storage/store.h"

namespace shardscope::s3 {

/// Makes a store like objectStore() that sends its requests to another client, which must outlive it.
std::shared_ptr<Store> objectStoreOn(Client& client);

/// Loads the module with AWS's library, and returns why not if that fails.
std::optional<std::string> loadModule();

} // namespace shardscope::s3
