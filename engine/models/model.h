#pragma once

// A model is a config.json, together with what its family derives from it.

#include "engine/models/family.h"
#include "engine/storage/location.h"

namespace shardscope {

struct Model {
    Location configFile;
    Json config;
    /// The family is null if none lists the config's `model_type`.
    const Family* family = nullptr;
    /// The spec is empty unless the family describes this config.
    std::optional<ModelSpec> spec;
    /// This says why there is no spec.
    std::string whyUnknown;
    /// The tokenizer lies here, even if the config has been edited in memory.
    Location folder;
};

/// Refuses a file that holds no JSON object.
Model readModel(const Location& configFile);

} // namespace shardscope
