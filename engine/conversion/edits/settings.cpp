// Loaders replace the job's hyperparameters with the saved ones, and a scheduler then overwrites the saved rate. So a
// setting changes everywhere that the checkpoint holds it.

#include "engine/conversion/edits/moments.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/names.h"
#include "engine/formats/ranks/details.h"
#include "engine/formats/series.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/storage/memory_store.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"

namespace shardscope::editing {
namespace {

using DictChange = std::function<py::Value(const py::Value&)>;

/// What does not change keeps its node, so that the pickle keeps its shared references.
py::Value withChangedDicts(const py::Value& value, const DictChange& change, int depth = 6) {
    if (depth == 0 || !(value.isMapping() || value.isSequence()))
        return value;
    if (value.isSequence()) {
        py::List elements = value.elements();
        for (py::Value& element : elements)
            element = withChangedDicts(element, change, depth - 1);
        return std::ranges::equal(elements, value.elements(), {}, &py::Value::node, &py::Value::node) ? value
               : value.kind() == py::Kind::Tuple ? py::makeTuple(std::move(elements))
                                                 : py::makeList(std::move(elements));
    }
    py::Value dict = value;
    for (const auto& [key, inner] : value.items())
        if (const py::Value changed = withChangedDicts(inner, change, depth - 1);
            key.isString() && changed.node() != inner.node())
            dict = dict.with(key.string(), changed);
    return change(dict);
}

template <class Details>
Details* ownDetails(Layout& layout) {
    const auto* saved = dynamic_cast<const Details*>(layout.details.get());
    const auto copy = saved ? std::make_shared<Details>(*saved) : nullptr;
    layout.details = copy ? copy : layout.details;
    return copy.get();
}

Companion* companionNamed(Layout& layout, std::string_view name) {
    const auto found = std::ranges::find(layout.companions, name, &Companion::name);
    return found == layout.companions.end() ? nullptr : &*found;
}

/// A schedule keeps its shape, and passes through the new rate at this step. One that is at zero gets it as its peak.
struct RateChange {
    double from = 0;
    double to = 0;
    py::Value operator()(const py::Value& rate) const {
        const std::optional<double> number = py::scalarOf(rate);
        return !number || from == to || *number == 0 ? rate : from == 0 || *number == from ? to : *number * (to / from);
    }
    bool operator==(const RateChange&) const = default;
};

py::Value withScaled(py::Value dict, std::initializer_list<std::string_view> keys, const RateChange& change) {
    for (const std::string_view key : keys)
        dict = dict.find(key) ? dict.with(key, change(dict[key])) : dict;
    return dict;
}

py::Value withScheduledRates(py::Value scheduler, const std::vector<RateChange>& changes) {
    const bool areAlike = std::ranges::count(changes, changes.front()) == std::ssize(changes);
    for (const std::string_view key : {"base_lrs", "_last_lr", "max_lrs"}) {
        if (!scheduler[key].isSequence())
            continue;
        py::List rates = scheduler[key].elements();
        if (rates.size() != changes.size() && !areAlike)
            refuse("the scheduler has {} rates for {}, so only one rate for all can be set", rates.size(),
                   counted(std::ssize(changes), "group"));
        for (std::size_t group = 0; group < rates.size(); ++group) {
            const RateChange& change = changes[areAlike ? 0 : group];
            rates[group] = key == "_last_lr" && change.from != change.to ? change.to : change(rates[group]);
        }
        scheduler = scheduler.with(key, py::makeList(std::move(rates)));
    }
    // Megatron's scheduler has one range of rates for all groups.
    return scheduler.find("num_steps") || scheduler.find("num_iters")
               ? withScaled(scheduler, {"max_lr", "start_lr", "min_lr"}, changes.front())
               : scheduler;
}

/// DeepSpeed's schedulers save only their position, and take their rates from the job's config at every step.
void followInConfig(Editor& editor, const RateChange& change, bool isForAll) {
    py::Value config;
    changeSavedDicts(editor.layout, [&](const py::Value& dict) {
        if (!isForAll || !dict["type"].isString() || !dict["params"].isMapping())
            return dict;
        const py::Value params = withScaled(
            dict["params"], {"lr", "warmup_min_lr", "warmup_max_lr", "cycle_min_lr", "cycle_max_lr"}, change);
        config = params.find("warmup_max_lr") ? params : config;
        return dict.with("params", params);
    });
    if (!editor.layout.state.scheduler.find("last_batch_iteration"))
        return;
    editor.pending().requirements.push_back(
        fmt::format("the new rate in its config too, as DeepSpeed's scheduler saves none{}",
                    config["warmup_max_lr"].isNumber()
                        ? fmt::format(": scheduler.params.warmup_max_lr {:.6g}", config["warmup_max_lr"].number())
                        : ""));
}

void setHyperparameter(Editor& editor, const Setting& setting, const std::string& text) {
    std::vector<ParameterGroup>& groups = editor.layout.state.groups;
    if (setting.group >= std::ssize(groups) && !groups.empty())
        refuse("the checkpoint has {}, counted from 0", counted(std::ssize(groups), "optimizer group"));
    if (groups.empty() || !groups.front().hyperparameters.find("lr"))
        return editor.pending().hyperparameters.push_back(text);
    std::vector<RateChange> changes;
    for (ParameterGroup& group : groups) {
        py::Value& saved = group.hyperparameters;
        const double rate = py::scalarOf(saved["lr"]).value_or(0);
        RateChange& change = changes.emplace_back(RateChange{rate, rate});
        if (setting.group && *setting.group != &group - groups.data())
            continue;
        if (!saved.find(setting.key))
            refuse("this optimizer has no {}", setting.key);
        saved = saved.with(setting.key, setting.value);
        if (setting.key == "lr") {
            change.to = setting.value.number();
            saved = withScaled(saved, {"initial_lr", "max_lr", "min_lr"}, change);
        }
    }
    if (std::ranges::count(editor.layout.files, deepspeed::sideFileName(0), &File::name) > 0)
        editor.pending().requirements.push_back(
            fmt::format("the new {} in its config too, if that run is `shardscope train`", setting.key));
    if (setting.key != "lr")
        return;
    changeSavedDicts(editor.layout, [&](const py::Value& dict) { return withScheduledRates(dict, changes); });
    if (isOfHuggingFace(editor.layout) && !editor.layout.state.scheduler.isNone())
        dropSchedulerFile(editor.layout);
    followInConfig(editor, changes.front(), !setting.group);
}

void setStep(Editor& editor, Index step) {
    Layout& layout = editor.layout;
    const std::optional<Index> before = layout.state.step;
    if (!before && layout.state.groups.empty())
        refuse("the checkpoint records no step");
    if (layout.state.other.find("pytorch-lightning_version") || layout.state.scheduler.find("num_steps") ||
        (layout.trainer && layout.trainer->kind == TrainerKind::Verl) || layout.state.scheduler.find("_schedulers"))
        refuse("Lightning, verl, Megatron and chained schedulers keep further counters that would not follow the step");
    const Index skipped = stepOf(layout.state.other["skipped_steps"]).value_or(0);
    // A scheduler may step once an epoch, or once for each rank as under Accelerate.
    const auto positionFor = [&](Index position) {
        const auto ratio = static_cast<double>(position) / static_cast<double>(before.value_or(0));
        return before > 0 && position > 0 && (position > *before || position < *before - skipped - 1)
                   ? static_cast<Index>(std::min(std::round(ratio * static_cast<double>(step)), 0x1p62))
                   : step;
    };
    changeSavedDicts(layout, [&](py::Value dict) {
        for (const std::string_view key : stepKeys)
            dict = before && dict[key].isNumber() && stepOf(dict[key]) == before ? dict.with(key, step) : dict;
        if (const std::optional<Index> last = stepOf(dict["last_epoch"]); last && dict.find("_last_lr"))
            dict = dict.with("last_epoch", positionFor(*last)).with("_step_count", positionFor(*last) + 1);
        dict = dict.find("last_batch_iteration") ? dict.with("last_batch_iteration", step - 1) : dict;
        return dict.find("skipped_steps") ? dict.with("skipped_steps", 0) : dict;
    });
    layout.state.step = step;
    setOptimizerStep(layout, step);
    if (before && layout.tag.starts_with(tagOfStep(*before)))
        layout.tag.replace(0, tagOfStep(*before).size(), tagOfStep(step));
    if (Companion* progress = companionNamed(layout, trainerStateFile))
        progress->location =
            fileInMemory(trainerStateFile, withConfigValue(progress->location.readText(), "global_step", step));
    if (layout.trainer && layout.trainer->progress.isObject())
        layout.trainer->progress.set("global_step", step);
    if (isOfHuggingFace(layout) && !layout.state.scheduler.isNone())
        dropSchedulerFile(layout);
}

void setLossScale(Editor& editor, double scale) {
    Layout& layout = editor.layout;
    TrainingState& state = layout.state;
    bool isFound = state.lossScale.has_value();
    const auto withScale = [&](const py::Value& dict) {
        const bool isGradScaler = dict.find("scale") && dict.find("growth_factor");
        isFound |= isGradScaler;
        return isGradScaler ? dict.with("scale", scale) : dict;
    };
    changeSavedDicts(layout, withScale);
    if (Companion* scaler = companionNamed(layout, scalerFile))
        scaler->location = fileInMemory(scalerFile, archiveOf(withScale(loadTrainerFile(scaler->location))));
    // DeepSpeed saves a scale of 1 for the other precisions too, and would apply any other that it loads.
    const auto isHalf = [](const Tensor& tensor) { return tensor.weightType() == DType::F16; };
    if (!isFound || (isOfDeepSpeed(layout.format) && std::ranges::none_of(layout.tensors, isHalf)))
        refuse("the checkpoint has no loss scale, which only training in fp16 uses");
    state.lossScale = state.lossScale ? std::optional(scale) : std::nullopt;
    if (state.lossScaler.find("cur_scale"))
        state.lossScaler = state.lossScaler.with("cur_scale", scale);
}

} // namespace

void changeSavedDicts(Layout& layout, const DictChange& change) {
    std::vector values{&layout.state.scheduler, &layout.state.other};
    const auto add = [&](py::List& list) {
        for (py::Value& value : list)
            values.push_back(&value);
    };
    if (auto* details = ownDetails<deepspeed::Details>(layout))
        add(details->clientStates);
    if (auto* details = ownDetails<ranks::Details>(layout)) {
        add(details->rests);
        add(details->extraStates);
    }
    if (auto* details = ownDetails<dcp::Details>(layout))
        for (auto& [key, ofRanks] : details->ownValues)
            add(ofRanks);
    for (py::Value* value : values)
        *value = withChangedDicts(*value, change);
}

void set(Editor& editor, const Edit& edit) {
    const Setting setting = parseSetting(edit.setting);
    if (setting.key == "step")
        setStep(editor, setting.value.integer());
    else if (setting.key == "loss_scale")
        setLossScale(editor, setting.value.number());
    else
        setHyperparameter(editor, setting, edit.setting);
    editor.tell("set " + edit.setting);
}

} // namespace shardscope::editing
