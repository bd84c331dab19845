#include "engine/formats/open.h"

#include "engine/formats/adapter_state.h"
#include "engine/formats/base_model.h"
#include "engine/formats/common/layout_builder.h"
#include "engine/formats/common/model_files.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/companions.h"
#include "engine/formats/consolidated/ungathered.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/locate.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/registry.h"
#include "engine/formats/several_models.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/models/model_form.h"
#include "engine/models/model_order.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

void includeOtherFolders(Located& located, const OpenOptions& options, Task& task) {
    const std::string name = located.listing.folder.name();
    for (const Location other : options.otherFolders) {
        const Location folder = resolvedSource(other);
        const Location own = (folder / name).isFolder() ? folder / name : locate(folder, task).listing.folder;
        located.listing.include(own);
        if (located.around)
            located.around->include(located.around->folder == located.listing.folder ? own : own.parent());
    }
}

void readHistory(LayoutBuilder& builder) try {
    if (const auto record = builder.listing.files.find(editsRecordFile); record != builder.listing.files.end())
        builder.layout.history = entriesOf(record->second.readJson());
} catch (const Error& error) {
    builder.report({.severity = Severity::Warning,
                    .code = "damaged_edits",
                    .message = fmt::format("{} cannot be read: {}", editsRecordFile, error.what())});
}

Layout read(const Located& located, const OpenOptions& options, Task& task) {
    located.listing.folder.store().requireSource(located.listing.folder);
    LayoutBuilder builder(located.listing, options, task);
    builder.layout.format = located.format->name;
    builder.layout.findings = located.notes;
    if (std::optional<Finding> newer = findNewerCheckpoint(located))
        builder.report(std::move(*newer));
    if (located.trainer)
        builder.layout.trainer = TrainerFolder{*located.trainer, located.around->folder, {}, located.modelNumber};
    findModel(builder, located.around);
    located.format->read(builder);
    lightning::read(builder);
    if (!located.format->isConsolidated())
        readHistory(builder);
    if (!options.names.empty())
        regroup(builder, parseGroupNames(options.names));
    if (located.trainer) {
        readTrainerFolder(builder, *located.around);
        if (located.modelNumber == 0)
            consolidated::checkModelCopies(builder, *located.around);
    }
    Layout layout = builder.finish();
    joinAdapterNames(layout);
    nameOptimizerState(layout);
    tieAsInConfig(layout);
    // A lone file shares its folder with anything, and so does a set of ONNX Runtime's files.
    if (layout.trainer ||
        (layout.format != "ort" && (!located.format->isConsolidated() || located.listing.chosen.empty())))
        listCompanions(layout, located.listing);
    if (located.around && located.around->folder != layout.folder)
        listCompanions(layout, *located.around);
    else if (layout.trainer && layout.trainer->location != layout.folder)
        listCompanions(layout, Listing::of(layout.trainer->location));
    ranks::forgetOtherSteps(layout);
    return layout;
}

} // namespace

Layout openCheckpoint(const Location& path, const OpenOptions& options, Task& task) {
    const Located located = locate(enclosingCheckpoint(resolvedSource(path)), task);
    const auto readModel = [&](Located model, const OpenOptions& own) {
        includeOtherFolders(model, own, task);
        return read(model, own, task);
    };
    try {
        Layout layout = located.models ? readSavedModels(located, options, readModel) : readModel(located, options);
        if (!options.base.empty())
            addBase(layout, openCheckpoint(options.base, {}, task));
        return layout;
    } catch (const Error& error) {
        if (error.kind() != Error::Kind::Input)
            throw;
        refuse("{}: {}", path.string(), error.what());
    }
}

Layout openCheckpoint(const Location& path) {
    Task task;
    return openCheckpoint(path, {}, task);
}

std::vector<fs::path> listCheckpoints(const fs::path& folder) {
    std::vector<fs::path> paths;
    for (const Location& checkpoint : checkpointsIn(folder))
        paths.push_back(checkpoint.string());
    return paths;
}

void requireWhole(const Layout& layout) {
    constexpr std::size_t mostShown = 8;
    std::vector<std::string> lines;
    std::string advice;
    for (const Finding& finding : layout.findings) {
        if (finding.severity != Severity::Error)
            continue;
        const bool namesTensors = !finding.tensors.empty() && finding.rank;
        lines.push_back(
            finding.message +
            (namesTensors ? fmt::format(" (rank {}; it holds {})", *finding.rank, joinFirst(finding.tensors, 3)) : ""));
        advice = advice.empty() ? finding.advice : advice;
    }
    if (lines.empty())
        return;
    failWithList(fmt::format("the checkpoint in {} is not whole:", layout.folder.string()),
                 shortened(lines, mostShown, ", which `shardscope verify` lists"), advice);
}

} // namespace shardscope
