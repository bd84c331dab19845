// A run that changes its framework keeps Adam's moments and step. Its groups and its scheduler take the new one's form.

#include "engine/edits/precision.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/megatron/args.h"
#include "engine/formats/megatron/common_state.h"
#include "engine/formats/megatron/groups.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/pretrained.h"
#include "engine/formats/megatron/stages.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/models/mapping.h"
#include "engine/models/model_order.h"
#include "engine/support/text.h"

namespace shardscope::megatron {
namespace {

void tell(Layout& layout, std::string message) {
    layout.findings.push_back({.severity = Severity::Warning, .code = "handover", .message = std::move(message)});
}

/// All parameters, or all that decay, must agree on it.
class CommonSetting {
public:
    explicit CommonSetting(std::string key) : m_key(std::move(key)) {}

    void take(const Tensor& parameter, const py::Value& own) {
        if (own.isNone())
            refuse("the source does not record the optimizer's {}; give it as in --set lr=1e-5", m_key);
        if (m_first && !isSameSetting(py::describe(own), py::describe(value)))
            refuse("Megatron's groups give {} and {} the same {}, and the source has {} and {}", m_first->name,
                   parameter.name, m_key, toText(py::describe(value)), toText(py::describe(own)));
        m_first = &parameter;
        value = own;
    }

    py::Value value;

private:
    std::string m_key;
    const Tensor* m_first = nullptr;
};

/// Sorts another trainer's parameters into Megatron's groups.
class Regrouping {
public:
    Regrouping(Layout& layout, const Layout* example, Details& details)
        : m_layout(layout), m_state(layout.state), m_example(example), m_details(details),
          m_args(example ? example->state.other["args"] : py::Value()) {}

    void run() {
        std::map<GroupKind, std::vector<std::size_t>, std::greater<>> members;
        for (const Tensor& tensor : m_layout.tensors) {
            if (tensor.kind == TensorKind::Nameless || isBuffer(tensor.name))
                continue;
            takeSettingsOf(tensor);
            members[kindOfParameter(tensor, m_args)].push_back(&tensor - m_layout.tensors.data());
        }
        const Index step = m_step.value.integer();
        std::vector<ParameterGroup> groups;
        for (auto& [kind, own] : members)
            groups.push_back({hyperparametersFor(kind), std::move(own), step});
        setGroups(m_layout, std::move(groups));
        m_state.step = m_state.step.value_or(step);
        addScheduler();
        if (m_decaysVectors)
            tell(m_layout, "the source decays its norms and biases, and Megatron does not");
    }

private:
    void takeSettingsOf(const Tensor& parameter) {
        const auto isOfAdam = [](const Content& content) {
            return !role::isMoment(content.role) || content.role == role::expAvg || content.role == role::expAvgSq;
        };
        if (!parameter.group || !parameter.find(role::expAvg) || !parameter.find(role::expAvgSq) ||
            !std::ranges::all_of(parameter.contents, isOfAdam))
            refuse("Megatron needs Adam's two moments, and no other state, for every parameter, and {} does not have "
                   "that. "
                   "`merge` writes the weights alone, which `reshape` then takes",
                   parameter.name);
        const py::Value own =
            withSettings(m_state.groups[*parameter.group].hyperparameters, m_layout, *parameter.group);
        m_rate.take(parameter, own["lr"]);
        m_peak = own.find("initial_lr") ? own["initial_lr"] : own["lr"];
        m_betas.take(parameter, own["betas"]);
        m_epsilon.take(parameter, own["eps"]);
        m_step.take(parameter, stepOf(scalarStateOf(m_layout, parameter)["step"]).value_or(0));
        if (kindOfParameter(parameter, m_args).decays)
            m_decay.take(parameter, own["weight_decay"]);
        else
            m_decaysVectors = m_decaysVectors || own["weight_decay"].truth();
    }

    /// Megatron finds each of its groups among the saved ones by these keys.
    py::Value hyperparametersFor(const GroupKind& kind) const {
        py::Value group = py::makeDict({{"wd_mult", kind.decays ? 1.0 : 0.0},
                                        {"lr_mult", 1.0},
                                        {"is_decoupled_lr", false},
                                        {"default_config", true},
                                        {"max_lr", m_peak},
                                        {"min_lr", 0.0},
                                        {"bias_correction", true}});
        for (const ParameterGroup& theirs : m_example ? m_example->state.groups : std::vector<ParameterGroup>())
            if (kindOfGroup(theirs.hyperparameters) == kind)
                group = theirs.hyperparameters;
        return group.with("lr", m_rate.value)
            .with("betas", py::makeTuple(m_betas.value.elements()))
            .with("eps", m_epsilon.value)
            .with("weight_decay", kind.decays ? m_decay.value : py::Value(0.0));
    }

    /// Megatron's scheduler counts samples, and a run refuses one whose settings are not its own unless it is told to.
    void addScheduler() {
        const std::optional<Index> batch = stepOf(m_args["global_batch_size"]);
        const std::optional<Index> samples =
            batch ? checkedMultiply(*batch, *m_state.step) : stepOf(m_state.other["global_samples"]);
        m_state.other = m_state.other.with(
            "args", withArgs(m_state.other["args"], Json::Object{{"consumed_train_samples", samples.value_or(0)}}));
        if (batch && m_example->state.scheduler.isMapping()) {
            m_state.scheduler = m_example->state.scheduler.with("num_steps", *samples);
            return;
        }
        m_state.scheduler = py::makeDict({{"max_lr", m_peak},
                                          {"min_lr", 0.0},
                                          {"num_steps", samples.value_or(0)},
                                          {"lr_warmup_steps", {}},
                                          {"lr_decay_style", {}},
                                          {"lr_decay_steps", {}}});
        m_details.requirements.push_back(
            flagsOf(Json::Object{{"lr", py::describe(m_peak)},
                                 {"min_lr", 0},
                                 {"weight_decay", py::describe(m_decay.value)},
                                 {"override_opt_param_scheduler", true},
                                 {"override_ckpt_iteration", samples ? Json() : Json(*m_state.step)}}));
        tell(m_layout,
             fmt::format("the source's schedule does not run under Megatron. The run's own goes on from step {}, so "
                         "give it the same warm-up and decay; --like takes them from a checkpoint of that run",
                         *m_state.step));
    }

    Layout& m_layout;
    TrainingState& m_state;
    const Layout* m_example;
    Details& m_details;
    py::Value m_args;
    CommonSetting m_rate{"lr"}, m_betas{"betas"}, m_epsilon{"eps"}, m_decay{"weight_decay"}, m_step{"step"};
    py::Value m_peak;
    bool m_decaysVectors = false;
};

/// The args are read back, as some settings depend on each other.
Json argsOfModel(const Layout& layout) {
    const Json needed = argsFor(*layout.model, coreFamily());
    Json args = savedArgsOf(needed, layout);
    const Json shown = modelArgsOf(args);
    for (const auto& [key, value] : needed.object())
        if (shown.find(key) && !isSameSetting(shown[key], value) &&
            std::ranges::count(coreFamily().looseArgs, key) == 0)
            refuse("Megatron has no counterpart of this {} model, which needs {} to be {}; with its other settings, "
                   "that is {}",
                   layout.model->family->name, key, toText(value), toText(shown[key]));
    return args;
}

void takeMegatronsNames(Layout& source, const Layout* example) {
    if (!source.model && example) {
        source.model = modelOf(*example);
        nameOptimizerState(source);
    }
    if (!source.model)
        refuse("nothing says which model this is, and so what Megatron calls its tensors. Give its config.json with "
               "--model");
    source = *fullyDequantized(std::make_shared<const Layout>(std::move(source)));
    if (Json config = source.model->config; config.find("quantization_config")) {
        std::erase_if(config.object(), [](const auto& item) { return item.first == "quantization_config"; });
        source.model = modelInMemory(config, source.model->folder);
    }
    source = mappedToTrainer(std::move(source), coreFamily());
    if (!source.model->spec->settings["tie_word_embeddings"].boolean() && !source.find(headName))
        refuse("the model has no lm_head, and Megatron's always has a head");
}

void describeModel(Layout& source, const Layout* example, Details& details) {
    py::Value& other = source.state.other;
    const py::Value theirs = example ? example->state.other["args"] : py::Value();
    if (source.model && !source.mapping.empty())
        requireSameFunction(modelArgsOf(plainArgsOf(theirs)), *source.model, coreFamily());
    if (theirs.find("num_layers")) {
        other = other.with("args", theirs);
    } else if (source.model && source.model->spec && !(isFormat(source.format) && other["args"].find("num_layers"))) {
        const Json args = argsOfModel(source);
        other = other.with("args", withArgs(withArgs({}, args), Json::Object{{"make_vocab_size_divisible_by", 128},
                                                                             {"add_position_embedding", true}}));
        details.requirements.push_back(flagsOf(args));
    }
}

/// These say how a run is laid out, and the others what it trains.
py::Value withLayoutOf(const py::Value& example, py::Value args) {
    std::vector<std::string> keys{"tensor_model_parallel_size",   "pipeline_model_parallel_size",
                                  "context_parallel_size",        "padded_vocab_size",
                                  "make_vocab_size_divisible_by", "moe_grouped_gemm",
                                  "overlap_grad_reduce",          "ddp_bucket_size"};
    keys.insert(keys.end(), pipelineKeys.begin(), pipelineKeys.end());
    for (const std::string& key : example.isNone() ? std::vector<std::string>() : keys)
        args = args.with(key, example[key]);
    return args;
}

} // namespace

void handOverOptimizer(Layout& layout) {
    TrainingState& state = layout.state;
    state.other = state.other.without({"args", "iteration", "num_floating_point_operations_so_far"});
    if (!std::exchange(state.moduleExtras, {}).empty())
        tell(layout, "the layers' _extra_state, such as the scales of FP8, is not kept");
    state.scheduler = {};
    py::List rates;
    py::List peaks;
    for (ParameterGroup& group : state.groups) {
        py::Value& own = group.hyperparameters;
        rates.push_back(own["lr"]);
        peaks.push_back(own.find("max_lr") ? own["max_lr"] : own["lr"]);
        own = own.without(
            {"wd_mult", "lr_mult", "is_decoupled_lr", "is_dsa_indexer", "default_config", "max_lr", "min_lr"});
        if (!own.find("betas") || !own.find("lr"))
            continue;
        own = withTorchAdamKeys(own.with("initial_lr", peaks.back()), true);
        own = own.find("bias_correction") ? own : own.with("bias_correction", true);
    }
    if (state.groups.empty())
        return;
    const Index step = state.step.value_or(0);
    state.scheduler = py::makeDict({{"base_lrs", py::makeList(peaks)},
                                    {"last_epoch", step},
                                    {"_step_count", step + 1},
                                    {"_is_initial", false},
                                    {"_get_lr_called_within_step", false},
                                    {"_last_lr", py::makeList(rates)},
                                    {"lr_lambdas", py::makeList(py::List(rates.size()))}});
    tell(layout,
         fmt::format("Megatron's schedule does not run without Megatron. The run's own goes on from step {}, so "
                     "give it the same warm-up and decay",
                     step));
    // The mapping has listed the parameters as transformers does, and its Trainer decays the same ones as Megatron.
    if (state.groupEvidence == GroupEvidence::Members)
        state.groupEvidence = GroupEvidence::Order;
}

void fitToMegatron(Layout& source, const Layout* example, ReshapeRequest& request) {
    const auto detailsOf = [](const Layout* layout) {
        const auto* details = layout ? dynamic_cast<const Details*>(layout->details.get()) : nullptr;
        return details ? *details : Details();
    };
    if (example && !isFormat(example->format))
        refuse("with a format of Megatron, --like takes a checkpoint of Megatron");
    const auto details = std::make_shared<Details>(detailsOf(&source));
    const bool isForeign = !isFormat(source.format);
    if (example) {
        const Details theirs = detailsOf(example);
        if (theirs.degrees != details->degrees)
            details->rankStates.clear();
        std::tie(details->degrees, details->impl, details->hasDistributedOptimizer) =
            std::tie(theirs.degrees, theirs.impl, theirs.hasDistributedOptimizer);
        request.dp = request.dp.value_or(example->topology.dp);
    }
    if (isForeign && !hasOwnNames(source))
        takeMegatronsNames(source, example);
    if (py::Value& other = source.state.other; !isForeign && other["args"].find("num_layers"))
        other = other.with("args", withLayoutOf(example ? example->state.other["args"] : py::Value(), other["args"]));
    else
        describeModel(source, example, *details);
    if (request.precision.empty() && (example || isForeign))
        request.precision = nameOf(
            example ? trainingPrecisionOf(*example)
                    : (source.trainer ? mixedPrecisionOf(source) : std::nullopt).value_or(trainingPrecisionOf(source)));
    const auto hasMoments = [](const Tensor& tensor) {
        return tensor.kind != TensorKind::Nameless &&
               std::ranges::any_of(tensor.contents, role::isMoment, &Content::role);
    };
    if (isForeign && std::ranges::any_of(source.tensors, hasMoments))
        Regrouping(source, example, *details).run();
    else if (isForeign)
        setGroups(source, {});
    source.trainer.reset();
    source.details = details;
}

} // namespace shardscope::megatron
