#include "engine/training/state/saved_state.h"

#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/deepspeed/loss_scaler.h"
#include "engine/formats/open.h"
#include "engine/layout/checksum_audit.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/replicas.h"
#include "engine/layout/tensor_reader.h"
#include "engine/training/state/divergence.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace shardscope::training {
namespace {

/// Without ZeRO, DeepSpeed saves optimizer state by position. Its groups are taken to be ours.
Layout openNamed(const fs::path& path, const ModelState& state) {
    Layout layout = openCheckpoint(path);
    if (std::ranges::count(layout.tensors, TensorKind::Nameless, &Tensor::kind) > 0) {
        std::vector<std::vector<std::string>> names(state.settings.size());
        for (const FlatGroup& group : state.groups)
            for (const Parameter* parameter : group.members)
                names[group.source].push_back(parameter->name);
        Task task;
        layout = openCheckpoint(path, {.names = toText(toJson(names))}, task);
    }
    requireWhole(layout);
    deepspeed::requireOneSave(layout);
    return layout;
}

Index integerOr(const py::Value& value, Index fallback) {
    return value.isNumber() ? value.integer() : fallback;
}

} // namespace

struct SavedState::Source {
    explicit Source(Layout opened) : layout(std::move(opened)) {}

    const Tensor* lookUp(const std::string& name) const {
        // A base model's folder names its tensors without the "transformer." of the model with a head.
        const Tensor* tensor = byName.find(name);
        return tensor != nullptr ? tensor : byName.find(name.substr(name.find('.') + 1));
    }

    const Tensor& tensorOf(const Parameter& parameter) const {
        const Tensor* tensor = lookUp(parameter.name);
        for (const std::string& alias : parameter.aliases)
            tensor = tensor != nullptr ? tensor : byName.find(alias);
        if (tensor == nullptr || tensor->bestWeights() == nullptr)
            refuse("{} lacks the model's {}", layout.folder.string(), parameter.name);
        if (const Shape shape = parameter.tensor.sizes().vec(); tensor->shape != shape)
            refuse("{} is {} in {}, and {} in the model", parameter.name, formatShape(tensor->shape),
                   layout.folder.string(), formatShape(shape));
        return *tensor;
    }

    void read(const Values& values, Range range, const at::Tensor& into) {
        if (range.empty())
            return;
        const bool direct = into.is_cpu() && into.is_contiguous();
        const at::Tensor host = direct ? into : at::empty(into.sizes(), into.scalar_type());
        reader.read(values, range, dtypeOf(host), static_cast<std::byte*>(host.data_ptr()));
        if (!direct)
            into.copy_(host);
    }

    void readFinite(const Tensor& tensor, const Content& content, Range range, const at::Tensor& into) {
        read({tensor, content}, range, into);
        if (!range.empty() && !allFinite(into))
            fail("the {} of {} in {} holds NaN or infinity. Start from an earlier checkpoint", content.role,
                 tensor.name, layout.folder.string());
    }

    /// The model has one tensor under all of a parameter's names, so the checkpoint must not have different ones.
    void requireTied(const Parameter& parameter, const Tensor& tensor, const at::Tensor& owned) {
        for (const std::string& alias : parameter.aliases) {
            const Tensor* other = byName.find(alias);
            if (other == nullptr || other->bestWeights() == nullptr)
                continue;
            const auto requireEqual = [&](const Values& copy) {
                const at::Tensor values = at::empty(owned.sizes());
                if (other->shape == tensor.shape)
                    read(copy, parameter.owned, values);
                if (other->shape != tensor.shape || !values.equal(owned.cpu()))
                    refuse("{} and {} differ in {}, and the model ties them. Untie them: for a built-in model, with "
                           "--set model.tie_word_embeddings=false",
                           tensor.name, alias, layout.folder.string());
            };
            const Content& weights = *other->bestWeights();
            if (other != &tensor)
                requireEqual({*other, weights});
            // A copy that only starts like the tensor is already one of its replicas in the layout.
            for (std::size_t replica = 1; hasEqualReplicas(weights) && replica < weights.replicas.size(); ++replica)
                requireEqual({*other, weights, replica});
        }
    }

    const Layout layout;
    const TensorsByName byName{layout};
    ChecksumAudit audit;
    SourceFiles files{layout, &audit};
    TensorReader reader{files};
};

SavedState::SavedState(const fs::path& checkpoint, const ModelState& state)
    : m_source(std::make_unique<Source>(openNamed(checkpoint, state))), m_state(state) {
    openSideFiles();
}

SavedState::~SavedState() = default;

void SavedState::openSideFiles() {
    const Layout& layout = m_source->layout;
    if (!fs::exists(SideFile::pathIn(layout.folder.localPath(), 0)))
        return;
    m_values = SideFile(SideFile::pathIn(layout.folder.localPath(), 0)).values();
    const int saved = ranks();
    for (int rank = m_state.world.rank(); rank < saved; rank += m_state.world.size()) {
        const fs::path path = SideFile::pathIn(layout.folder.localPath(), rank);
        const Json& values = m_share.emplace_back(path).values();
        if (values["ranks"].integer() != layout.topology.dp || values["step"].integer() != layout.state.step)
            refuse("{} is of step {} on {} ranks, unlike the checkpoint around it", path.string(),
                   values["step"].integer(), values["ranks"].integer());
    }
    if (saved == m_state.world.size())
        m_values = m_share.front().values();
}

void SavedState::loadWeights(bool strict) const {
    for (const Parameter& parameter : m_state.parameters) {
        const Tensor& tensor = m_source->tensorOf(parameter);
        const at::Tensor master = parameter.in(parameter.group->master);
        m_source->readFinite(tensor, *tensor.bestWeights(), parameter.owned, master);
        m_source->requireTied(parameter, tensor, master);
    }
    const auto load = [&](const Parameter& parameter, Range range, const at::Tensor& into) {
        if (!strict && m_source->lookUp(parameter.name) == nullptr)
            return;
        const Tensor& tensor = m_source->tensorOf(parameter);
        m_source->read({tensor, *tensor.bestWeights()}, range, into);
    };
    for (const Parameter& parameter : m_state.frozen)
        load(parameter, parameter.owned,
             parameter.shard.defined() ? parameter.shard.narrow(0, 0, parameter.owned.size()) : parameter.tensor);
    for (const auto& [name, buffer] : m_state.buffers)
        load({name, {}, buffer}, {0, buffer.numel()}, buffer);
}

void SavedState::readOwned(const Parameter& parameter, std::string_view role, const at::Tensor& into) const {
    const Tensor& tensor = m_source->tensorOf(parameter);
    const Content* content = tensor.find(role);
    if (content == nullptr && parameter.size > 0)
        refuse("{} has no {} for {}, so training cannot resume from it. To start from its weights, merge it into a "
               "folder and give that as the config's model",
               m_source->layout.folder.string(), role, parameter.name);
    if (content != nullptr)
        m_source->readFinite(tensor, *content, parameter.owned, into);
}

void SavedState::loadMoments() const {
    for (const Parameter& parameter : m_state.parameters) {
        readOwned(parameter, role::expAvg, parameter.in(parameter.group->expAvg));
        readOwned(parameter, role::expAvgSq, parameter.in(parameter.group->expAvgSq));
    }
}

void SavedState::checkReads() const {
    Task task;
    m_source->audit.finish(m_source->layout, task);
    m_source->files.checkUnchanged();
}

std::optional<double> SavedState::scalar(const Parameter& parameter, std::string_view key) const {
    return py::scalarOf(m_source->tensorOf(parameter).scalars[key]);
}

Index SavedState::optimizerStep() const {
    const TrainingState& saved = m_source->layout.state;
    for (const ParameterGroup& group : saved.groups)
        if (group.step)
            return *group.step;
    return saved.step.value_or(0) - integerOr(saved.other["skipped_steps"], 0);
}

Counters SavedState::counters() const {
    const RunConfig& config = m_state.config;
    const TrainingState& saved = m_source->layout.state;
    if (!saved.step)
        refuse("{} does not say how many steps it has trained", m_source->layout.folder.string());
    Counters counters{*saved.step, integerOr(saved.other["skipped_steps"], 0),
                      integerOr(saved.other["global_samples"], *saved.step * config.batch.total)};
    counters.schedulerIteration =
        integerOr(saved.scheduler["last_batch_iteration"], counters.steps - counters.skippedSteps - 1);
    if (config.precision != Precision::Fp16)
        return counters;
    LossScaler& scaler = counters.scaler = LossScaler::initial(config.lossScale);
    if (const Json* own = m_values.find("loss_scaler")) {
        scaler = fromJson<LossScaler>(*own);
    } else if (const deepspeed::LossScale theirs = deepspeed::lossScaleOf(saved.lossScaler); theirs.dynamic) {
        scaler = {theirs.scale, theirs.iteration, theirs.lastOverflow, static_cast<int>(theirs.hysteresis)};
    }
    scaler.hysteresis = std::min(scaler.hysteresis, config.lossScale.hysteresis);
    if (config.lossScale.fixed > 0)
        scaler.scale = config.lossScale.fixed;
    return counters;
}

void SavedState::restoreTraffic() const {
    Traffic& traffic = m_state.world.traffic();
    traffic.trainingBytes = m_values.isNull() ? 0 : m_values["bytes_sent"].integer();
    traffic.otherBytes = m_values.isNull() ? 0 : m_values["other_bytes"].integer();
}

std::vector<std::string> SavedState::notes() const {
    const OptimizerConfig& optimizer = m_state.config.optimizer;
    std::vector<std::string> notes;
    if (optimizer.compresses() && !hasSideFiles())
        notes.emplace_back("the checkpoint does not hold every rank's compression errors, so they start from zero");
    else if (optimizer.compresses() && !samePartition())
        notes.push_back(fmt::format("the compression errors of {} ranks at stage {} were redistributed, keeping "
                                    "their effect on the average",
                                    ranks(), m_values["stage"].integer()));
    return notes;
}

std::optional<std::string> SavedState::changedDecay() const {
    const std::vector<ParameterGroup>& groups = m_source->layout.state.groups;
    for (const Parameter& parameter : m_state.parameters) {
        const std::optional<int> group = m_source->tensorOf(parameter).group;
        const double decay = m_state.settings[parameter.group->source].weightDecay;
        const py::Value saved = group ? groups.at(*group).hyperparameters["weight_decay"] : py::Value();
        if (saved.isNumber() && saved.number() != decay)
            return fmt::format("the config's hyperparameters replace the checkpoint's: the weight decay of {} was {} "
                               "and is now {}",
                               parameter.name, saved.number(), decay);
    }
    return std::nullopt;
}

std::string SavedState::path() const {
    return m_source->layout.folder.string();
}

ScriptState SavedState::scriptState() const {
    const Layout& layout = m_source->layout;
    ScriptState script{.client = layout.state.other, .scheduler = layout.state.scheduler};
    if (!m_values.isNull() && ranks() == m_state.world.size())
        script.ofRank = m_values["script"];
    script.groups.resize(m_state.settings.size());
    for (const FlatGroup& group : m_state.groups) {
        const auto savedGroupOf = [&](const Parameter* member) { return m_source->tensorOf(*member).group; };
        const std::optional<int> saved = savedGroupOf(group.members.front());
        if (saved && std::ranges::count(group.members, saved, savedGroupOf) == std::ssize(group.members))
            script.groups[group.source] = layout.state.groups.at(*saved).hyperparameters;
    }
    return script;
}

bool SavedState::hasSideFiles() const {
    return m_values["optimizer"] == toJson(m_state.config.optimizer.kind);
}

bool SavedState::samePartition() const {
    return ranks() == m_state.world.size() && m_values["stage"].integer() == m_state.config.zero.stage;
}

void SavedState::readLocal(const std::string& name, const at::Tensor& into) const {
    const bool own = ranks() == m_state.world.size();
    const at::Tensor sum = at::zeros({into.numel()});
    for (const SideFile& file : m_share) {
        const at::Tensor values = file.read(name);
        if (!values.defined())
            continue; // saved before the errors were in use, or for a group that did not freeze
        if (values.numel() != into.numel())
            refuse("{} has {} elements in {}, and {} are needed; the parameter groups have changed", name,
                   values.numel(), m_source->layout.folder.string(), into.numel());
        own ? sum.copy_(values) : sum.add_(values, 1.0 / ranks());
    }
    if (!own)
        m_state.world.sum(sum);
    into.copy_(sum);
}

} // namespace shardscope::training
