#include "engine/conversion/edits/editor.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/models/model_order.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope {
namespace editing {
namespace {

/// The order is that of EditKind.
constexpr std::array editFunctions{
    average,  take,  resetOptimizer, set,           rename,       drop,         resizeVocabulary,
    foldLora, slice, transpose,      reshape,       concatenate,  splitTensors, stack,
    unstack,  order, repairWeights,  repairMoments, roundMasters, joinReplicas, rebuildShards};
static_assert(editFunctions.size() == static_cast<std::size_t>(EditKind::RebuildShards) + 1);

void requireDistinctNames(const Layout& layout) {
    std::unordered_set<std::string> taken;
    for (const Tensor& tensor : layout.tensors) {
        for (std::string& name : namesOf(tensor)) {
            if (name.empty() || name.size() > 4096)
                refuse("a tensor's name must have 1 to 4,096 bytes, and one would have {}", name.size());
            if (!taken.insert(name).second)
                refuse("two tensors would be named {}", name);
        }
    }
}

bool changesNames(const Edit& edit) {
    return !edit.into.empty() || edit.edit == EditKind::Rename || edit.edit == EditKind::FoldLora ||
           edit.edit == EditKind::Take;
}

/// Lists every module that holds a tensor, at any depth.
std::unordered_set<std::string> modulesIn(const Layout& layout) {
    std::unordered_set<std::string> modules;
    for (const Tensor& tensor : layout.tensors)
        for (const std::string& name : namesOf(tensor))
            for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
                modules.insert(name.substr(0, dot));
    return modules;
}

/// A module that DeepSpeed lists without any tensor looks like one whose frozen weights were left out.
void forgetEmptiedModules(Layout& layout, std::unordered_set<std::string> gone) {
    const auto* saved = dynamic_cast<const deepspeed::Details*>(layout.details.get());
    if (!saved || !saved->moduleAttributes || !(*saved->moduleAttributes)["_metadata"].isMapping())
        return;
    for (const std::string& module : modulesIn(layout))
        gone.erase(module);
    py::Items versions = (*saved->moduleAttributes)["_metadata"].items();
    const auto isGone = [&](const auto& entry) {
        const std::string path = entry.first.isString() ? entry.first.string() + '.' : "";
        for (std::size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1))
            if (gone.contains(path.substr(0, dot)))
                return true;
        return false;
    };
    if (std::erase_if(versions, isGone) == 0)
        return;
    auto details = std::make_shared<deepspeed::Details>(*saved);
    details->moduleAttributes = saved->moduleAttributes->with("_metadata", py::makeOrderedDict(std::move(versions)));
    layout.details = std::move(details);
}

} // namespace
} // namespace editing

Layout withEdits(Layout stored, const CheckpointRef& checkpoint, const InputOpener& open, std::string_view format) {
    using namespace editing;
    if (checkpoint.edits.size() > mostEdits)
        refuse("the limit is {} edits at once", formatCount(mostEdits));
    std::unordered_set<std::string> modules = modulesIn(stored);
    // FSDP1, whose files leave the order open, needs one step for all the parameters of a flat one.
    const bool hasOwnSteps = keepsStepOfEachParameter(format) && stored.state.groupEvidence == GroupEvidence::Order;
    Editor editor(std::move(stored), checkpoint, open, hasOwnSteps);
    for (std::size_t index = 0; index < checkpoint.edits.size(); ++index) {
        const Edit& edit = checkpoint.edits[index];
        try {
            editor.layout.history.push_back(entryOf(edit));
            editFunctions.at(static_cast<std::size_t>(edit.edit))(editor, editOf(editor.layout.history.back()));
            if (changesNames(edit))
                requireDistinctNames(editor.layout);
        } catch (const Error& error) {
            const std::optional<std::string> value = optionValueOf(edit);
            const std::string title =
                value ? optionOf(edit.edit) + (value->empty() ? "" : ' ' + *value) : nameOf(edit.edit);
            throw Error(error.kind(), checkpoint.edits.size() > 1
                                          ? fmt::format("edit {} ({}): {}", index + 1, title, error.what())
                                          : fmt::format("{}: {}", title, error.what()));
        }
    }
    if (editor.pending().opensOrder)
        orderAsModel(editor.layout);
    forgetEmptiedModules(editor.layout, std::move(modules));
    return std::move(editor.layout);
}

bool keepsStepOfEachParameter(std::string_view format) {
    return isFullState(format) || format == "dcp" || format == lightning::fileFormat;
}

} // namespace shardscope
