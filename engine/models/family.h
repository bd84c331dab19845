#pragma once

// A family says what no checkpoint records about an architecture. Each file of resources/families/ is one: a rule file,
// whose "family" section has the members of Family.

#include "engine/shapes/region.h"
#include "engine/support/fields.h"

#include <map>
#include <memory>

namespace re2 {
class RE2;
}

namespace shardscope {

struct ParameterSpec {
    std::string name;
    Shape shape;
    /// Embeddings, the last norm and the head are in layer -1, and a parameter of no expert has expert -1.
    Index layer = -1;
    Index expert = -1;
    /// A tied parameter is listed once, and has its other names here.
    std::vector<std::string> aliases;
    /// A buffer is saved with the parameters, but no optimizer holds it.
    bool isBuffer = false;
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
    /// This is the config with the family's defaults, and with each key under the family's spelling.
    Json settings;
};

/// A member is a parameter or buffer if it has a `shape`, and a submodule if it names a `module`. docs/models.md has
/// the forms of sizes and conditions.
struct ModuleMember {
    std::string name;
    std::optional<std::vector<std::string>> shape;
    std::string module;
    /// One of these sizes makes the submodule a numbered list.
    std::string layers, experts;
    std::string onlyIf, unless;
    std::string tiedTo, tiedIf;
    bool buffer = false;
    SHARDSCOPE_FIELDS(name, shape, module, layers, experts, onlyIf, unless, tiedTo, tiedIf, buffer)
};

/// transformers 5 stacks a layer's experts in memory, but saves them one by one under these names.
struct SavedExperts {
    std::string module;
    std::vector<std::string> gateUp, down;
    SHARDSCOPE_FIELDS(module, gateUp, down)
};

/// One expert's matrix within a tensor that stacks all experts of a layer.
struct ExpertPart {
    std::string name;
    Box box;
};

/// Turns the names that transformers has in memory into others, by replacing patterns in turn.
class Renaming {
public:
    Renaming() = default;
    /// The object maps each pattern to its replacement.
    explicit Renaming(const Json& replacements);
    std::string operator()(std::string name) const;

private:
    std::vector<std::pair<std::shared_ptr<const re2::RE2>, std::string>> m_replacements;
};

/// Each of `of` names a module or tensor in transformers, and together they are the trainer's `name`. In these names,
/// # stands for a layer's number, and @ for an expert's.
struct MappedModule {
    std::string name;
    std::vector<std::string> of;
    /// With this key of the config, the trainer has that many groups of rows, each with its share of every part.
    std::string groups;
    /// transformers has fused this many equal parts itself.
    Index parts = 1;
    bool transposed = false, vocabulary = false;
    SHARDSCOPE_FIELDS(of, groups, parts, transposed, vocabulary)
};

/// These values of the args mean the same as those of the config. `copied` pairs an arg with a key of equal value.
struct SettingCase {
    Json args = Json::Object(), config = Json::Object(), copied = Json::Object();
    SHARDSCOPE_FIELDS(args, config, copied)
};

/// How one trainer holds the family's model. mapping.h runs it.
struct Mapping {
    std::string architecture;
    /// transformers takes these values for the keys that a config lacks.
    Json defaults = Json::Object();
    /// One case of each setting must fit.
    std::vector<std::vector<SettingCase>> settings;
    std::vector<MappedModule> tensors;
};

struct Family {
    std::string name;
    /// The family with this name supplies the config keys, modules and rules that this one does not give.
    std::string extends;
    /// A config.json belongs to the family if its `model_type` is one of these.
    std::vector<std::string> modelTypes;
    /// The split rules apply unasked only if a tensor's name matches this, and no family of higher priority has a
    /// match.
    std::string detect;
    int priority = 0;
    /// `aliases` maps a config key to another spelling, which wins, and `defaults` to its value when it is absent.
    /// `fixed` gives keys that the model's code does not read from the config.
    Json aliases = Json::Object(), defaults = Json::Object(), fixed = Json::Object();
    /// These are the replacements of a Renaming: to what `save_pretrained` writes, and a list of them to older names.
    Json savedNames = Json::Object(), olderNames = Json::Array();
    std::optional<SavedExperts> savedExperts;
    /// Stored tensors that match these are no part of the model: it computes the first kind itself, and skips the
    /// other.
    std::string recomputed, unused;
    /// Each module lists its members in the order of registration, and may use those above it. "model" is the root.
    Json modules = Json::Object();
    /// The mappings are listed under the names of the trainers' families.
    Json mappings = Json::Object();
    /// The rest is for a trainer's family. An arg with any other than its neutral value changes the function, and
    /// needs a setting in the mapping. An arg that an older release does not save has its neutral or absent value.
    Json neutralArgs = Json::Object(), absentArgs = Json::Object();
    /// These args may differ from a config: the tensors' shapes prove them, or they do not change the function.
    std::vector<std::string> looseArgs;
    /// These replacements turn the trainer's other spellings into those of the mappings.
    Json plainNames = Json::Object();
    SHARDSCOPE_FIELDS(name, extends, modelTypes, detect, priority, aliases, defaults, fixed, savedNames, olderNames,
                      savedExperts, recomputed, unused, modules, mappings, neutralArgs, absentArgs, looseArgs,
                      plainNames)

    Renaming savedNameOf, plainNameOf;
    std::map<std::string, Mapping> mappingByTrainer;
    std::vector<Renaming> olderNamesOf;
    std::map<std::string, std::vector<ModuleMember>> membersByModule;
    Json ruleFile;

    /// `config` has the keys of a config.json.
    ModelSpec specFor(Json config) const;
    /// Lists the matrices that `save_pretrained` splits this tensor into, or none if it is not split.
    std::vector<ExpertPart> expertsIn(const std::string& name, const Shape& shape) const;
};

/// A family that extends another finds it among `others`.
Family parseFamily(std::string_view text, std::string_view origin, const std::vector<Family>& others = {});
/// The built-in families are sorted by falling priority.
const std::vector<Family>& families();
/// Returns null for a `model_type` that no family lists.
const Family* familyOf(std::string_view modelType);
const Family& familyNamed(std::string_view name);
/// Refuses a family without a mapping for the trainer. `whyUnknown` says why the family is null.
const Mapping& mappingOf(const Family* family, const Family& trainer, const std::string& whyUnknown);

void refuseUnknownKeys(const Json& json, const std::vector<std::string>& known);

} // namespace shardscope
