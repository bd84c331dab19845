#include "engine/formats/trainers/verl_step.h"

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/common/target_builder.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr std::string_view verlDataFile = "data.pt";
constexpr std::string_view verlMarker = "latest_checkpointed_iteration.txt";
constexpr std::string_view verlStepPattern = "global_step_{}";

bool holdsRankFiles(const std::vector<FolderEntry>& entries) {
    return std::ranges::any_of(
        entries, [](const FolderEntry& entry) { return entry.name.find("_world_size_") != std::string::npos; });
}

bool namesVerlRun(const Location& path, const Location& step) {
    return !path.empty() && (path.resolved() == step.parent() || path.resolved() == step.parent() / verlMarker);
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

void readVerlStep(LayoutBuilder& builder, const Listing& step) {
    if (builder.layout.trainer->modelNumber > 0 || step.has(verlDataFile))
        return;
    // People often copy only the roles, and verl then resumes with a warning of its own.
    builder.report(
        {.severity = Severity::Warning,
         .code = "missing_data_position",
         .message = fmt::format("{} is missing, so verl would start its data from the beginning", verlDataFile),
         .advice = "verl writes it after the models. Unless you removed it, the save did not finish.",
         .file = std::string(verlDataFile)});
}

bool writesVerlStep(const Layout& source, std::string_view format) {
    return source.trainer && source.trainer->kind == TrainerKind::Verl && format == source.format;
}

void arrangeAsVerlStep(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const Location& saved = source.trainer->location;
    const auto step = matchNumbers(saved.name(), verlStepPattern);
    const bool writesRun = step && namesVerlRun(builder.reshape.source.path, saved);
    const auto liesAround = [&](const File& file) {
        return std::ranges::any_of(source.companions, [&](const Companion& companion) {
            return !companion.location.isWithin(source.entry) &&
                   companion.name == file.name.substr(0, file.name.find('/'));
        });
    };
    for (File& file : builder.target.layout.files)
        file.name =
            (writesRun ? saved.name() + '/' : "") + (liesAround(file) ? "" : source.entry.name() + '/') + file.name;
    if (source.trainer->modelNumber > 0)
        return;
    if (!writesRun)
        return builder.require(
            fmt::format("resume_mode=resume_path, with the output named {}, as verl takes its step from that",
                        step ? saved.name() : "global_step_N"));
    builder.require("the output as default_local_dir");
    builder.appendBytes(builder.addFile(std::string(verlMarker)), std::to_string(step->front()));
}

} // namespace shardscope
