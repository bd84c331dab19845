#include "engine/formats/members.h"

#include "engine/formats/common/own_metadata.h"
#include "engine/formats/deepspeed/names.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/registry.h"
#include "engine/formats/series.h"
#include "engine/formats/universal/universal.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

bool isModelFile(const std::string& name) {
    static const RE2 pattern(R"((model|pytorch_model|adapter_model|diffusion_pytorch_model)(-\d+-of-\d+)?)"
                             R"(\.(safetensors|bin)(\.index\.json)?)");
    return RE2::FullMatch(name, pattern);
}

/// Matches the files that the Trainer and Accelerate resume from, beside the model.
bool isTrainerState(const std::string& name) {
    static const RE2 pattern(
        R"(rng_state(_\d+)?\.pth|random_states_\d+\.pkl|custom_checkpoint_\d+\.pkl|scaler\.pt|)"
        R"((optimizer|scheduler|sampler)(_\d+)?\.(pt|bin)|optimizer_\d+(_rank\d+\.bin)?|)"
        R"(pytorch_model(_\d+)?|pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin)?|(pytorch_)?model_\d+\.(safetensors|bin))");
    return RE2::FullMatch(name, pattern);
}

/// A Trainer's output folder has a trainer_state.json too, beside the final model and the steps.
bool isTrainerCheckpoint(const Listing& listing) {
    return listing.has(trainerStateFile) &&
           (std::ranges::any_of(listing.folders, isTrainerState) ||
            std::ranges::any_of(listing.files, [](const auto& file) { return isTrainerState(file.first); }));
}

bool isDcpFile(const std::string& name) {
    static const RE2 pattern(R"(.*\.distcp|(__)?\d*\.metadata|shard-\d+-model-\d+-of-\d+\.safetensors)");
    return RE2::FullMatch(name, pattern);
}

/// Each prefix is a checkpoint of its own.
std::optional<std::string> ortPrefixOf(const std::string& name) {
    static const RE2 pattern(R"((.*?)(?:\.ZeRO\.\d+\.\d+)?\.ort\.pt)");
    std::string prefix;
    return RE2::FullMatch(name, pattern, &prefix) ? std::optional(prefix) : std::nullopt;
}

std::set<std::string> ortPrefixesIn(const Listing& listing) {
    std::set<std::string> prefixes;
    for (const auto& [name, path] : listing.files)
        if (const std::optional<std::string> prefix = ortPrefixOf(name))
            prefixes.insert(*prefix);
    return prefixes;
}

bool anyFile(const Listing& listing, bool (*fits)(const std::string&)) {
    return std::ranges::any_of(listing.files, [&](const auto& file) { return fits(file.first); });
}

/// A folder holds one sharded checkpoint, which our readers take before anything else in it.
void addShards(const Listing& old, const Listing& fresh, std::set<std::string>& members) {
    for (std::string& name : deepspeed::Inventory(old).names)
        members.insert(std::move(name));
    if (old.folders.contains("zero") && (old.folder / universal::optimizerFile).exists())
        members.insert("zero");
    for (std::string& name : megatron::membersIn(old))
        members.insert(std::move(name));
    std::set<std::string> prefixes = ortPrefixesIn(fresh);
    if (prefixes.empty() && ortPrefixesIn(old).size() == 1)
        prefixes = ortPrefixesIn(old);
    for (const auto& [name, path] : old.files) {
        const std::optional<std::string> prefix = ortPrefixOf(name);
        if (isDcpFile(name) || (prefix && prefixes.contains(*prefix)))
            members.insert(name);
    }
}

void addModelAndState(const Listing& old, std::set<std::string>& members) {
    const bool isAdapter = old.has("adapter_model.safetensors") || old.has("adapter_model.bin");
    for (const auto& [name, path] : old.files)
        if (isModelFile(name) || isTrainerState(name) || name == trainerStateFile ||
            (isAdapter && name == "adapter_config.json"))
            members.insert(name);
    for (const std::string& name : old.folders)
        if (isTrainerState(name))
            members.insert(name);
}

} // namespace

std::set<std::string> staleMembers(const Listing& old, const Listing& fresh, std::optional<Index> step) {
    std::set<std::string> members;
    addShards(old, fresh, members);
    members.merge(ranks::formerRankFiles(old, fresh));
    // Otherwise a model beside shards is an export, which no loader mixes with them.
    if (anyFile(fresh, isModelFile) || fresh.has(trainerStateFile) || fresh.has("random_states_0.pkl") ||
        fresh.has("pytorch_model_fsdp.bin") || isTrainerCheckpoint(old))
        addModelAndState(old, members);
    // A Trainer's folder is one step, so its tag is no other step but the same one in its former layout.
    if (step && fresh.has(trainerStateFile) && isTrainerCheckpoint(old))
        if (const std::string tag = tagOfStep(*step); old.folders.contains(tag))
            members.insert(tag);
    for (const TagMarker& marker : tagMarkers())
        if (old.has(marker.file))
            members.emplace(marker.file);
    if (old.has(editsRecordFile))
        members.emplace(editsRecordFile);
    std::erase_if(members, [&](const std::string& name) { return fresh.has(name) || fresh.folders.contains(name); });
    return members;
}

bool isTensorFolder(const Listing& fresh, std::string_view name) {
    return name == "zero" && !deepspeed::Inventory(fresh).names.empty();
}

int precedenceOf(std::string_view name, bool isFolder) {
    if (name == trainerStateFile || name == "random_states_0.pkl")
        return 5;
    if (isTagMarker(name))
        return 4;
    if (name.ends_with(".index.json") || name.ends_with(".metadata") || name.ends_with("_model_states.pt"))
        return 3;
    // The Trainer looks for the model's folder, and passes over an optimizer that is not there.
    if (isModelFile(std::string(name)) || name.starts_with("pytorch_model_fsdp") || name.ends_with(".ort.pt"))
        return 2;
    return isFolder ? 1 : 0;
}

} // namespace shardscope
