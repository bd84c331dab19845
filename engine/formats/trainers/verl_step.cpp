#include "engine/formats/trainers/verl_step.h"

#include "engine/formats/common/target_builder.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr std::string_view verlMarker = "latest_checkpointed_iteration.txt";
constexpr std::string_view verlStepPattern = "global_step_{}";

bool holdsRankFiles(const std::vector<FolderEntry>& entries) {
    return std::ranges::any_of(entries, [](const FolderEntry& entry) { return entry.name.contains("_world_size_"); });
}

} // namespace

bool isVerlStep(const Listing& folder) {
    if (!folder.folders.contains("actor") && !folder.has(verlDataFile))
        return false;
    const std::vector<FolderEntry> actor = (folder.folder / "actor").listIfReadable();
    // verl prunes an old step by deleting its roles, and leaves the rest.
    return holdsRankFiles(actor) || (actor.empty() && matchNumbers(folder.folder.name(), verlStepPattern) &&
                                     folder.files.size() == (folder.has(verlDataFile) ? 1U : 0U));
}

std::vector<std::string> verlRolesIn(const Listing& step) {
    std::vector<std::string> roles{"actor"};
    if (step.folders.contains("critic"))
        roles.emplace_back("critic");
    return roles;
}

bool namesVerlRun(const Layout& source, const Location& path) {
    if (!source.trainer || source.trainer->kind != TrainerKind::Verl || path.empty())
        return false;
    const Location& step = source.trainer->location;
    return matchNumbers(step.name(), verlStepPattern) &&
           (path.resolved() == step.parent() || path.resolved() == step.parent() / verlMarker);
}

std::string verlStepFolderOf(const TargetBuilder& builder) {
    return namesVerlRun(builder.source, builder.reshape.source.path) ? builder.source.trainer->location.name() + '/' : "";
}

void finishVerlStep(TargetBuilder& builder) {
    const TrainerFolder& trainer = *builder.source.trainer;
    const auto step = matchNumbers(trainer.location.name(), verlStepPattern);
    if (verlStepFolderOf(builder).empty()) {
        builder.require(fmt::format("trainer.resume_from_path: the output, named {}, as verl takes its step from that",
                                    step ? trainer.location.name() : "global_step_N"));
        return;
    }
    builder.require("trainer.default_local_dir: the output");
    if (trainer.modelNumber == 0)
        builder.appendBytes(builder.addFile(std::string(verlMarker)), std::to_string(step->front()));
}

} // namespace shardscope
