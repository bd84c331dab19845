#include "engine/formats/trainers/handover.h"

#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>

namespace shardscope {
namespace {

/// The Trainer exempts these names and every nn.LayerNorm. A vector of weights is taken for one of those,
/// unless it is DoRA's magnitude.
bool trainerDecays(const Tensor& tensor) {
    static const RE2 exempt(R"(bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.))");
    return !RE2::PartialMatch(lowerCase(tensor.name), exempt) &&
           !(tensor.shape.size() == 1 && tensor.name.ends_with(".weight") &&
             tensor.name.find(".lora_magnitude_vector.") == std::string::npos);
}

bool isAdamGroup(const py::Value& hyperparameters) {
    return hyperparameters.find("lr") && hyperparameters.find("betas") && !hyperparameters.find("max_coeff");
}

/// A scheduler has one entry for each group in these lists.
py::Value withListsForGroups(py::Value scheduler, const std::vector<ParameterGroup>& groups) {
    if (!scheduler.isMapping() || groups.empty())
        return scheduler;
    // The groups themselves record most of what the lists hold.
    constexpr std::pair<std::string_view, std::string_view> lists[] = {
        {"base_lrs", "initial_lr"}, {"_last_lr", "lr"}, {"lr_lambdas", ""}, {"min_lrs", ""}, {"max_lrs", ""}};
    for (const auto& [key, own] : lists) {
        const py::Value saved = scheduler[key];
        if (!saved.isSequence() || saved.elements().empty() || saved.elements().size() == groups.size())
            continue;
        py::List entries;
        for (const ParameterGroup& group : groups)
            entries.push_back(group.hyperparameters.find(own)
                                  ? group.hyperparameters[own]
                                  : saved.elements()[std::min(entries.size(), saved.elements().size() - 1)]);
        scheduler = scheduler.with(key, py::makeList(std::move(entries)));
    }
    return scheduler;
}

class Handover {
public:
    Handover(const Layout& source, const ReshapeRequest& request)
        : m_layout(source), m_state(m_layout.state), m_request(request) {}

    void toDeepSpeed() {
        // The engine drops groups without parameters before it loads.
        std::erase_if(m_state.groups, [](const ParameterGroup& group) { return group.members.empty(); });
        renumberGroups();
        if (m_request.zeroStage != 0)
            suitDeepSpeedAdam();
        const std::optional<DType> precision =
            m_request.precision.empty() && m_request.like.empty() ? mixedPrecisionOf(m_layout) : std::nullopt;
        for (Tensor& tensor : m_layout.tensors)
            if (precision && tensor.kind == TensorKind::Trainable && tensor.weightType() == DType::F32)
                tensor.precision = precision;
        if (const std::optional<double> scale = py::scalarOf(loadTrainerFile(m_layout, scalerFile)["scale"]))
            m_state.lossScale = scale;
    }

    void fromDeepSpeed() {
        if (m_request.source.names.empty() && m_request.like.empty())
            splitAsTrainer();
        for (ParameterGroup& group : m_state.groups)
            suitTorchAdam(group.hyperparameters);
        if (const py::Value last = m_state.scheduler["last_batch_iteration"]; last.kind() == py::Kind::Int)
            translateScheduler(std::clamp<Index>(last.integer(), -1, Index{1} << 60) + 1);
        // The trainer's folder has a file for the scale.
        if (isOfHuggingFace(m_layout))
            m_state.lossScale.reset();
    }

    /// Returns whether that changed the scheduler.
    bool fitScheduler(const py::Value& saved) {
        m_state.scheduler = withListsForGroups(m_state.scheduler, m_state.groups);
        if (m_state.scheduler.node() == saved.node())
            return false;
        dropSchedulerFile(m_layout);
        return true;
    }

    Layout finish() { return std::move(m_layout); }

private:
    void tell(std::string message) {
        m_layout.findings.push_back({.severity = Severity::Warning, .code = "handover", .message = std::move(message)});
    }

    void renumberGroups() {
        for (int group = 0; group < std::ssize(m_state.groups); ++group)
            for (const std::size_t member : m_state.groups[group].members)
                m_layout.tensors[member].group = group;
    }

    /// FusedAdam and CPUAdam look up this key, and pass the step to C++ as an integer. PyTorch's Adam takes both too.
    void suitDeepSpeedAdam() {
        for (ParameterGroup& group : m_state.groups) {
            if (!isAdamGroup(group.hyperparameters) || !group.hyperparameters.find("amsgrad"))
                continue;
            if (!group.hyperparameters.find("bias_correction"))
                group.hyperparameters = group.hyperparameters.with("bias_correction", true);
            for (const std::size_t member : group.members)
                if (py::Value& scalars = m_layout.tensors[member].scalars; const auto step = stepOf(scalars["step"]))
                    scalars = scalars.with("step", *step);
        }
    }

    void suitTorchAdam(py::Value& hyperparameters) {
        if (!isAdamGroup(hyperparameters))
            return;
        const py::Value& configured = m_state.other["ds_config"]["optimizer"]["params"];
        const bool isCoupled =
            optimizerTypeOf(m_layout) == "adam" && configured.find("adam_w_mode") && !configured["adam_w_mode"].truth();
        if (isCoupled && hyperparameters["weight_decay"].truth())
            tell("the run added its weight decay to the gradients, as torch.optim.Adam does and AdamW does not");
        if (hyperparameters.find("bias_correction") && !hyperparameters["bias_correction"].truth())
            tell("the run did not correct Adam's bias, and PyTorch's Adam always does");
        hyperparameters = withTorchAdamKeys(hyperparameters, !isCoupled);
        const py::Value& peak = m_state.other["ds_config"]["scheduler"]["params"]["warmup_max_lr"];
        if (!m_state.scheduler.isNone() && !hyperparameters.find("initial_lr"))
            hyperparameters = hyperparameters.with("initial_lr", peak.isNumber() ? peak : hyperparameters["lr"]);
    }

    /// The Trainer's own optimizer has two groups. DeepSpeed drops the second if it is empty, and an optimizer from
    /// DeepSpeed's config has all parameters in one.
    void splitAsTrainer() {
        if (!m_layout.trainer || m_layout.trainer->kind != TrainerKind::Trainer || m_state.groups.size() != 1 ||
            std::ranges::count(m_layout.tensors, TensorKind::Nameless, &Tensor::kind) > 0)
            return;
        ParameterGroup decayed{m_state.groups.front().hyperparameters, {}, m_state.groups.front().step};
        ParameterGroup exempt = decayed;
        for (const std::size_t member : m_state.groups.front().members)
            (trainerDecays(m_layout.tensors[member]) ? decayed : exempt).members.push_back(member);
        if (exempt.members.empty())
            exempt.hyperparameters = exempt.hyperparameters.with("weight_decay", 0.0);
        else if (optimizerTypeOf(m_layout).empty())
            return; // The script made this optimizer, and will make it again.
        else if (exempt.hyperparameters["weight_decay"].truth())
            tell("DeepSpeed's optimizer had one group, and the output has the Trainer's two. Norms and biases keep "
                 "their weight decay, although a new run of the Trainer gives them none");
        m_state.groups = {std::move(decayed), std::move(exempt)};
        renumberGroups();
    }

    /// DeepSpeed's schedulers save only their position. Without base rates here, the run keeps its own.
    void translateScheduler(Index steps) {
        py::List rates;
        for (const ParameterGroup& group : m_state.groups)
            rates.push_back(group.hyperparameters["lr"]);
        m_state.scheduler = py::makeDict({{"last_epoch", steps},
                                          {"_step_count", steps + 1},
                                          {"lr_lambdas", py::makeList(py::List(rates.size()))},
                                          {"_last_lr", py::makeList(rates)}});
        const py::Value& type = m_state.other["ds_config"]["scheduler"]["type"];
        tell(fmt::format("DeepSpeed's {} does not run without DeepSpeed. The run's own scheduler goes on from step {}, "
                         "so give it the same warm-up and decay",
                         type.isString() ? type.string() : "scheduler", steps));
    }

    Layout m_layout;
    TrainingState& m_state;
    const ReshapeRequest& m_request;
};

} // namespace

std::optional<Layout> handedOver(const Layout& source, std::string_view format, const ReshapeRequest& request) {
    const bool isOfLightning = source.state.other.find("pytorch-lightning_version") != nullptr;
    if (!isOfHuggingFace(source) && !isOfLightning && !isFullState(format) && request.like.empty())
        return std::nullopt;
    const bool changesEngine = isOfDeepSpeed(source.format) != isOfDeepSpeed(format);
    // Names or a checkpoint to be like can change the number of groups.
    if (!changesEngine && request.source.names.empty() && request.like.empty())
        return std::nullopt;
    Handover handover(source, request);
    if (changesEngine)
        isOfDeepSpeed(format) ? handover.toDeepSpeed() : handover.fromDeepSpeed();
    handover.fitScheduler(source.state.scheduler);
    return handover.finish();
}

} // namespace shardscope
