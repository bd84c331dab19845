#pragma once

// A family says what no checkpoint records about an architecture. Each file of resources/families/ is one: a rule file,
// whose "family" section has the members of Family.

#include "engine/shapes/region.h"
#include "engine/support/fields.h"

#include <map>

namespace shardscope {

struct ParameterSpec {
    std::string name;
    Shape shape;
    /// Embeddings, the last norm and the head are in layer -1, and a parameter of no expert has expert -1.
    Index layer = -1;
    Index expert = -1;
    /// A tied parameter is listed once, and has its other names here.
    std::vector<std::string> aliases;
};

/// The parameter `name` is the parameter `source` if the config sets `key`.
struct Tie {
    std::string name;
    std::string source;
    std::string key;
    bool holds = false;
};

struct ModelSpec {
    /// They are in the order of PyTorch's `named_parameters()`, and include all experts.
    std::vector<ParameterSpec> parameters;
    std::vector<Tie> ties;
};

/// A member is a parameter if it has a `shape`, and a submodule if it names a `module`. A size is arithmetic over the
/// config's keys, such as "2 * a + b / c". A condition is a key, or "every KEY" for the last of each KEY layers.
struct ModuleMember {
    std::string name;
    std::optional<std::vector<std::string>> shape;
    std::string module;
    /// One of these sizes makes the submodule a numbered list.
    std::string layers, experts;
    std::string onlyIf, unless;
    std::string tiedTo, tiedIf;
    SHARDSCOPE_FIELDS(name, shape, module, layers, experts, onlyIf, unless, tiedTo, tiedIf)
};

/// transformers 5 stacks a layer's experts in memory, but saves them one by one under these names.
struct SavedExperts {
    std::string module;
    std::vector<std::string> gateUp, down;
    SHARDSCOPE_FIELDS(module, gateUp, down)
};

struct Family {
    std::string name;
    /// A config.json belongs to the family if its `model_type` is one of these.
    std::vector<std::string> modelTypes;
    /// The split rules apply unasked only if a tensor's name matches this, and no family of higher priority has a
    /// match.
    std::string detect;
    int priority = 0;
    /// `aliases` maps a config key to another spelling, which wins, and `defaults` to its value when it is absent.
    Json aliases = Json::Object(), defaults = Json::Object();
    std::optional<SavedExperts> savedExperts;
    /// Each module lists its members in the order of registration, and may use those above it. "model" is the root.
    Json modules = Json::Object();
    SHARDSCOPE_FIELDS(name, modelTypes, detect, priority, aliases, defaults, savedExperts, modules)

    std::map<std::string, std::vector<ModuleMember>> membersByModule;
    Json ruleFile;

    /// `config` has the keys of a config.json.
    ModelSpec specFor(Json config) const;
};

Family parseFamily(std::string_view text, std::string_view origin);
/// The built-in families are sorted by falling priority.
const std::vector<Family>& families();
/// Returns null for a `model_type` that no family lists.
const Family* familyOf(std::string_view modelType);

void refuseUnknownKeys(const Json& json, const std::vector<std::string>& known);

} // namespace shardscope
