#include "engine/formats/common/layout_builder.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/lightning/saved.h"

namespace shardscope::lightning {
namespace {

void reportUnfinished(LayoutBuilder& builder, std::string_view file) {
    builder.report(
        {.code = std::string(finding::unfinishedSave),
         .message = fmt::format("the save did not finish: {} is missing, and Lightning writes it last", file),
         .advice = "Use an earlier checkpoint, which `shardscope latest` finds. With --allow-loss, what was "
                   "saved still converts.",
         .file = std::string(file)});
}

/// Without meta.pt, only the folder's name and the optimizer's key show whose the shards are.
bool lacksSideFile(const LayoutBuilder& builder) {
    const auto* details = dynamic_cast<const dcp::Details*>(builder.layout.details.get());
    return details && !builder.listing.has(dcp::sideFile) && builder.listing.folder.name().ends_with(".ckpt") &&
           !builder.layout.state.other.truth() && dcp::keyOf(details->optimizers.front().path) == "optimizer_0";
}

} // namespace

void read(LayoutBuilder& builder) {
    Layout& layout = builder.layout;
    TrainingState& state = layout.state;
    if (lacksSideFile(builder))
        reportUnfinished(builder, dcp::sideFile);
    if (layout.trainer || !isOfTrainer(layout))
        return;
    const std::string version = "Lightning " + state.other[versionKey].string();
    layout.producer = layout.producer.starts_with("DeepSpeed") ? version + " with " + layout.producer : version;
    // Under DeepSpeed too, it is Lightning that steps the scheduler and restores it.
    if (const py::Value saved = state.other[schedulersKey]; saved.isSequence() && saved.elements().size() == 1) {
        state.scheduler = saved.elements().front();
        state.other = state.other.without({schedulersKey});
    }
    if (layout.format == "torch" && layout.files.size() == 1) {
        readOptimizers(builder);
    } else if (layout.format == "dcp") {
        layout.trainer = TrainerFolder{TrainerKind::Lightning, layout.folder};
    } else if (layout.tag == tag && !layout.folder.parent().listIfReadable().empty()) {
        layout.trainer = TrainerFolder{TrainerKind::Lightning, layout.folder.parent()};
        if (!(layout.folder.parent() / "latest").exists())
            reportUnfinished(builder, "latest");
    }
}

std::string ownFormatOf(const Layout& layout) {
    return layout.format == "torch" && std::ranges::count(layout.files, false, &File::isBorrowed) == 1 &&
                   isOfTrainer(layout)
               ? std::string(fileFormat)
               : layout.format;
}

} // namespace shardscope::lightning
