#include "engine/conversion/like.h"

#include "engine/conversion/like_names.h"
#include "engine/edits/precision.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/deepspeed/example_settings.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/open.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/registry.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/layout/layout_index.h"
#include "engine/models/model_order.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

bool hasNamelessState(const Layout& layout) {
    return std::ranges::count(layout.tensors, TensorKind::Nameless, &Tensor::kind) > 0;
}

/// The same script made both optimizers, if their groups hold the same shapes in the same order.
void nameStateAs(const Layout& example, Layout& source) {
    const std::vector<ParameterGroup>& groups = example.state.groups;
    if (example.state.groupEvidence != GroupEvidence::Order || groups.size() != source.state.groups.size())
        return;
    const TensorsByName byName(source);
    std::map<std::size_t, std::size_t> parameterOfState;
    for (std::size_t group = 0; group < groups.size(); ++group) {
        const auto fits = [&](std::size_t position, std::size_t theirs) {
            const Tensor& state = source.tensors[position];
            const Tensor* parameter = byName.find(example.tensors[theirs].name);
            parameterOfState.emplace(position, parameter - source.tensors.data());
            return state.kind == TensorKind::Nameless && (state.contents.empty() || state.shape == parameter->shape);
        };
        if (!std::ranges::equal(source.state.groups[group].members, groups[group].members, fits))
            return;
    }
    attachStates(source, parameterOfState);
}

/// Takes the example's groups, with the source's progress.
class Regrouper {
public:
    Regrouper(const Layout& example, Layout& source)
        : m_example(example), m_source(source), m_saved(source.state.groups) {}

    std::vector<std::string> run() {
        const TensorsByName byName(m_source);
        std::vector<ParameterGroup> groups;
        for (const ParameterGroup& theirs : m_example.state.groups) {
            ParameterGroup& group = groups.emplace_back();
            for (const std::size_t member : theirs.members)
                group.members.push_back(byName.find(m_example.tensors[member].name) - m_source.tensors.data());
            settle(group, theirs.hyperparameters, groups.size() - 1);
        }
        setGroups(m_source, std::move(groups));
        m_source.state.groupEvidence = m_example.state.groupEvidence;
        return m_warnings;
    }

private:
    void settle(ParameterGroup& group, const py::Value& theirs, std::size_t index) {
        std::set<int> origins;
        for (const std::size_t member : group.members)
            if (const std::optional<int> own = m_source.tensors[member].group)
                origins.insert(*own);
        const ParameterGroup saved =
            m_saved.empty() ? ParameterGroup() : m_saved[origins.empty() ? 0 : *origins.begin()];
        group.step = saved.step;
        group.hyperparameters = theirs;
        if (!saved.hyperparameters.find("lr")) {
            // The example's scheduler has already moved its rate.
            const py::Value& rate = theirs["initial_lr"];
            group.hyperparameters = withSettings(rate.isNone() ? theirs : theirs.with("lr", rate), m_source, index);
            return;
        }
        // A run that groups its parameters otherwise does so to decay them otherwise.
        const auto isSameGroup = origins.size() == 1 && m_saved.size() == m_example.state.groups.size();
        for (const auto& [key, value] : saved.hyperparameters.items())
            if (isSameGroup || key.string() != "weight_decay" || !theirs.find("weight_decay"))
                group.hyperparameters = group.hyperparameters.with(key.string(), value);
        for (const int origin : origins)
            for (const auto& [key, value] : m_saved[origin].hyperparameters.items())
                if (const py::Value& now = group.hyperparameters[key.string()];
                    py::describe(value) != py::describe(now))
                    m_warnings.push_back(fmt::format("in group {}, parameters of the source's group {} change their {} "
                                                     "from {} to {}",
                                                     index, origin, key.string(), toText(py::describe(value)),
                                                     toText(py::describe(now))));
    }

    const Layout& m_example;
    Layout& m_source;
    const std::vector<ParameterGroup> m_saved;
    std::vector<std::string> m_warnings;
};

/// DeepSpeed's schedulers and PyTorch's cannot load each other's state, but either can go on from the other's position.
/// A run with a scheduler also fails on a checkpoint without one.
void takeSchedulerOf(const Layout& example, Layout& source) {
    const py::Value& theirs = example.state.scheduler;
    py::Value& ours = source.state.scheduler;
    const bool isOfEngine = theirs.find("last_batch_iteration") != nullptr;
    if ((!isOfEngine && !theirs.find("last_epoch")) ||
        !(ours.isNone() || ours.find(isOfEngine ? "last_epoch" : "last_batch_iteration")))
        return;
    const Index done = ours.isNone() ? 0
                       : isOfEngine  ? stepOf(ours["last_epoch"]).value_or(0)
                                     : stepOf(ours["last_batch_iteration"]).value_or(-1) + 1;
    if (isOfEngine) {
        ours = theirs.with("last_batch_iteration", done - 1);
    } else {
        py::List rates;
        for (const ParameterGroup& group : source.state.groups)
            rates.push_back(group.hyperparameters["lr"]);
        ours = theirs.with("last_epoch", done).with("_step_count", done + 1).with("_last_lr", py::makeList(rates));
        ours = done == 0 ? ours.with("base_lrs", py::makeList(rates)) : ours;
    }
    dropSchedulerFile(source);
}

void takeSettingsOf(const Layout& example, Layout& source, ReshapeRequest& request) {
    if (request.format.empty())
        request.format = lightning::ownFormatOf(example);
    const auto format = std::ranges::find(formats(), request.format, &Format::name);
    const auto takes = [&](std::string_view key) {
        return format != formats().end() && std::ranges::count(format->options, key) > 0;
    };
    forEachDegree(request, [&](const ParallelAxis& axis, std::optional<int>& degree) {
        if (!degree && takes(axis.key))
            degree = example.topology.*axis.degree;
    });
    if (!request.zeroStage && takes("zero_stage"))
        request.zeroStage = example.topology.zeroStage;
    if (request.precision.empty())
        request.precision = nameOf(trainingPrecisionOf(example));
    if (request.format == example.format && takes("zero_stage"))
        deepspeed::takeSettingsOf(example, source, request);
    else if (request.format == example.format && example.format == "dcp")
        dcp::takeKeysOf(example, source);
    else if (request.format == example.format)
        ranks::saveLike(example, source);
}

} // namespace

Layout openExample(const std::string& path, Layout& source) {
    Layout example;
    try {
        example = openCheckpoint(path);
    } catch (const Error& error) {
        refuse("--like: {}", error.what());
    }
    if (const auto fault = std::ranges::find(example.findings, Severity::Error, &Finding::severity);
        fault != example.findings.end())
        refuse("the checkpoint of --like is not whole: {}", fault->message);
    Layout& other = example.model ? source : example;
    if (!other.model) {
        other.model = example.model ? example.model : source.model;
        nameOptimizerState(other);
    }
    if (hasNamelessState(example))
        refuse("the checkpoint of --like does not name the parameters of its optimizer's groups. Give the model's "
               "config with --model, or the names with --names instead of --like");
    orderAsModel(example);
    return example;
}

std::vector<std::string> followExample(const Layout& example, Layout& source, ReshapeRequest& request) {
    takeNamesOf(example, source);
    if (hasNamelessState(source))
        nameStateAs(example, source);
    const bool regroups = !example.state.groups.empty() && !hasNamelessState(source) && request.source.names.empty();
    std::vector<std::string> warnings = regroups ? Regrouper(example, source).run() : std::vector<std::string>();
    if (regroups)
        takeSchedulerOf(example, source);
    takeSettingsOf(example, source, request);
    return warnings;
}

std::vector<std::string> otherExamplesIn(const std::string& like, std::size_t count) {
    if (like.empty())
        return std::vector<std::string>(count);
    const Layout example = openCheckpoint(like);
    if (example.otherModels.size() != count)
        refuse("the source holds {} models, and the checkpoint of --like {}", count + 1,
               example.otherModels.size() + 1);
    std::vector<std::string> paths;
    for (const std::shared_ptr<const Layout>& other : example.otherModels)
        paths.push_back(other->entry.string());
    return paths;
}

} // namespace shardscope
