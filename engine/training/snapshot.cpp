#include "engine/training/snapshot.h"

#include "engine/conversion/destination.h"
#include "engine/conversion/execute.h"
#include "engine/conversion/planning.h"
#include "engine/formats/common/file_names.h"
#include "engine/formats/common/model_files.h"
#include "engine/formats/deepspeed/loss_scaler.h"
#include "engine/formats/deepspeed/names.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/config/prediction.h"
#include "engine/storage/memory_store.h"
#include "engine/storage/staging.h"
#include "engine/support/text.h"
#include "engine/training/state/device.h"
#include "engine/training/state/divergence.h"
#include "engine/training/state/side_file.h"

#include <ATen/ops/empty.h>

#include <numeric>
#include <set>

namespace shardscope::training {
namespace {

constexpr std::string_view hiddenSuffix = ".ranks.shardscope-partial";

/// NFS keeps a deleted file as .nfsXXXX while someone reads it. What is left stays hidden, until a later try.
void tryToRemove(const fs::path& hidden) {
    std::error_code ignored;
    // The files go one by one, because remove_all gives up at the first that stays.
    if (!fs::is_symlink(hidden, ignored))
        for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(hidden, ignored), {}))
            fs::remove_all(entry, ignored);
    fs::remove_all(hidden, ignored);
}

/// Replaces each by a copy in one block of host memory, which is mapped much faster than many small ones.
void copyToHost(const std::vector<at::Tensor*>& tensors) {
    const auto roomFor = [](const at::Tensor* tensor) { return roundUp(static_cast<Index>(tensor->nbytes()), 64); };
    const at::Tensor block =
        at::empty({std::transform_reduce(tensors.begin(), tensors.end(), Index{0}, std::plus(), roomFor)}, at::kByte);
    Index end = 0;
    for (at::Tensor* tensor : tensors) {
        const at::Tensor room = block.narrow(0, end, roomFor(tensor)).view(tensor->scalar_type());
        end += roomFor(tensor);
        *tensor = room.narrow(0, 0, tensor->numel()).view(tensor->sizes()).copy_(tensor->detach());
    }
}

/// Describes the state of all ranks as a Layout, in which only the pieces that this rank holds have a place.
class Describer {
public:
    Describer(const ModelState& state, const ExtraState& extra, bool withoutFrozen) : m_state(state), m_extra(extra) {
        const RunConfig& config = state.config;
        layout->topology = {.dp = state.world.size(), .ep = config.moe.epSize, .zeroStage = config.zero.stage};
        layout->state.groups.resize(state.settings.size());
        addTrainable();
        trained = memory.size();
        if (!withoutFrozen)
            for (const Parameter& parameter : state.frozen)
                place(add(parameter.name, TensorKind::Frozen, parameter.tensor, parameter.aliases), role::weight,
                      parameter.shard.defined() ? parameter.shard.narrow(0, 0, parameter.owned.size())
                                                : parameter.tensor,
                      parameter.owned.begin);
        // A forward pass changes running statistics while the rest is being copied.
        for (const auto& [name, tensor] : state.buffers)
            place(add(name, TensorKind::Buffer, tensor, {}), role::weight, tensor.detach().clone(), 0);
    }

    const std::shared_ptr<Layout> layout = std::make_shared<Layout>();
    /// Each of the layout's files has one tensor.
    std::vector<at::Tensor> memory;
    /// This many of them, from the first on, belong to trainable parameters.
    std::size_t trained = 0;

private:
    Tensor& add(const std::string& name, TensorKind kind, const at::Tensor& like, std::vector<std::string> aliases) {
        return layout->tensors.emplace_back(Tensor{name, kind, like.sizes().vec(), std::move(aliases)});
    }

    void place(Tensor& tensor, std::string_view role, const at::Tensor& values, Index begin, bool held = true) {
        std::vector<Piece> pieces;
        if (held && values.numel() > 0) {
            const auto bytes = static_cast<Index>(values.nbytes());
            pieces.push_back({{begin, begin + values.numel()}, {static_cast<FileId>(memory.size()), 0}});
            layout->files.push_back({.name = tensor.name, .stamp = {bytes}, .records = {{0, bytes}}});
            memory.push_back(values);
        }
        tensor.content(role, dtypeOf(values)).replicas = {{{fullSlice(tensor.shape), Placement::listed(pieces)}}};
    }

    void addParameter(const Parameter& parameter, const std::string& name) {
        const FlatGroup& group = *parameter.group;
        const bool held = name == parameter.name;
        layout->state.groups[group.source].members.push_back(layout->tensors.size());
        Tensor& tensor = add(name, TensorKind::Trainable, parameter.tensor, parameter.aliases);
        tensor.group = static_cast<int>(group.source);
        const Index begin = parameter.owned.begin;
        if (group.weights.defined())
            place(tensor, role::weight, parameter.inFull(group.weights), 0, held);
        else
            place(tensor, role::weight, parameter.in(group.weightShard), begin);
        if (m_state.config.zero.stage > 0 || !group.master.is_same(group.weightShard))
            place(tensor, role::master, parameter.in(group.master), begin, held);
        place(tensor, role::expAvg, parameter.in(group.expAvg), begin, held);
        place(tensor, role::expAvgSq, parameter.in(group.expAvgSq), begin, held);
        if (const auto shared = m_extra.shared.find(parameter.index); shared != m_extra.shared.end())
            for (const auto& [role, values] : shared->second)
                place(tensor, role, values, begin);
        if (const auto scalars = m_extra.scalars.find(parameter.index); scalars != m_extra.scalars.end())
            tensor.scalars = py::fromJson(scalars->second);
    }

    /// A layer's local experts stand for those of every expert rank.
    void addTrainable() {
        const MoeConfig& moe = m_state.config.moe;
        const int local = moe.experts / moe.epSize;
        const auto& parameters = m_state.parameters;
        for (auto first = parameters.begin(); first != parameters.end();) {
            if (!first->group->experts) {
                addParameter(*first, first->name);
                ++first;
                continue;
            }
            const auto last =
                std::find_if(first, parameters.end(), [](const Parameter& p) { return !p.group->experts; });
            for (int expertRank = 0; expertRank < moe.epSize; ++expertRank)
                for (auto at = first; at != last; ++at) {
                    const deepspeed::ExpertName name = deepspeed::expertNameOf(at->name).value();
                    addParameter(*at, name.with(expertRank * local + name.number % local));
                }
            first = last;
        }
        // A script's groups need not follow the model's order. Without experts, a tensor has its parameter's index.
        if (moe.experts == 0)
            for (const FlatGroup& group : m_state.groups)
                std::ranges::transform(group.members, layout->state.groups[group.source].members.begin(),
                                       &Parameter::index);
    }

    const ModelState& m_state;
    const ExtraState& m_extra;
};

py::Value hyperparametersOf(const RunConfig& config, const GroupSettings& group, const Counters& counters) {
    const OptimizerConfig& optimizer = config.optimizer;
    py::Items items{{"lr", learningRateAt(config.scheduler, group.learningRate, counters.schedulerIteration)},
                    {"betas", py::makeTuple({group.beta1, group.beta2})},
                    {"eps", group.epsilon},
                    {"weight_decay", group.weightDecay},
                    {"bias_correction", optimizer.biasCorrection}};
    if (optimizer.kind == OptimizerKind::Lamb || optimizer.kind == OptimizerKind::OneBitLamb)
        items.insert(items.end(),
                     {{"max_grad_norm", 0.0}, {"max_coeff", optimizer.maxCoeff}, {"min_coeff", optimizer.minCoeff}});
    if (group.nonFreeze)
        items.emplace_back("non_freeze", true);
    return py::makeDict(std::move(items));
}

py::Value lossScalerOf(const LossScaleConfig& config, const LossScaler& scaler) {
    return deepspeed::makeLossScaler({.scale = scaler.scale,
                                      .dynamic = config.fixed == 0,
                                      .iteration = scaler.iteration,
                                      .lastOverflow = scaler.lastOverflow,
                                      .window = config.window,
                                      .minimum = config.minimum,
                                      .delayedShift = config.hysteresis,
                                      .hysteresis = scaler.hysteresis,
                                      .consecutiveHysteresis = config.consecutiveHysteresis});
}

void describeProgress(TrainingState& saved, const ModelState& state, Index optimizerStep, const Counters& counters) {
    const RunConfig& config = state.config;
    saved.step = counters.steps;
    for (std::size_t group = 0; group < saved.groups.size(); ++group) {
        saved.groups[group].hyperparameters = hyperparametersOf(config, state.settings[group], counters);
        saved.groups[group].step = optimizerStep;
    }
    if (config.precision == Precision::Fp16) {
        saved.lossScale = counters.scaler.scale;
        saved.lossScaler = lossScalerOf(config.lossScale, counters.scaler);
    }
    // The iteration is saved even without a scheduler, so that a run can take one up when it resumes.
    saved.scheduler = py::makeDict({{"last_batch_iteration", counters.schedulerIteration}});
    saved.other = py::makeDict({{"skipped_steps", counters.skippedSteps}, {"global_samples", counters.samples}});
    if (!config.deepspeed.isObject())
        return;
    py::Value used = py::fromJson(config.deepspeed);
    // We ignore this key, and readers of the files would believe it.
    if (const py::Value zero = used["zero_optimization"]; zero.isMapping())
        used = used.with("zero_optimization", zero.without({"round_robin_gradients"}));
    saved.other = saved.other.with("ds_config", used);
}

/// Where both have a key, the engine's value is the one that was used.
void addScriptState(TrainingState& saved, const ScriptState& script) {
    const auto add = [](py::Value& dict, const py::Value& more) {
        for (const auto& [key, value] : more.items())
            if (dict.find(key.string()) == nullptr)
                dict = dict.with(key.string(), value);
    };
    add(saved.other, script.client);
    for (std::size_t group = 0; group < script.groups.size(); ++group)
        add(saved.groups.at(group).hyperparameters, script.groups[group]);
    if (!script.scheduler.isNone())
        saved.scheduler = script.scheduler;
}

/// An expert's weights have a file of their own, which the first rank that holds them writes.
int writerOf(const Plan& plan, FileId file, const MoeConfig& moe) {
    const File& target = plan.target().layout.files[file];
    if (moe.experts == 0 || target.name.find("_expert_") == std::string::npos)
        return target.rank;
    return deepspeed::expertNameOf(plan.fillsOf(file).at(0).tensor->name).value().number / (moe.experts / moe.epSize);
}

/// With these, a merged checkpoint is a model folder that transformers loads.
void writeModelFiles(const ModelConfig& model, const fs::path& tagFolder) {
    if (model.huggingFace.isObject())
        replaceFile(tagFolder / "config.json", toText(model.huggingFace, true) + '\n');
    if (model.pretrained.empty())
        return;
    for (const auto& [name, path] : modelFilesIn(model.pretrained)) {
        fs::create_directories((tagFolder / name).parent_path());
        if (!fs::exists(tagFolder / name))
            replaceFile(tagFolder / name, path.readBytes());
    }
}

} // namespace

struct Snapshot::Content {
    std::string tag;
    int rank = 0;
    ModelConfig model;
    MoeConfig moe;
    ReshapeRequest request;
    std::shared_ptr<Layout> layout;
    /// Each of the layout's files has one. These and `local` are the live tensors, and then their copies.
    std::vector<at::Tensor> memory;
    std::vector<NamedTensor> local;
    std::size_t trained = 0;
    Json values;
    std::map<std::string, std::string> scriptFiles;
    std::function<void(const std::function<void()>&)> besideComputing;
    std::optional<Plan> plan;
    std::vector<FileId> files;
};

Snapshot::Snapshot(const ModelState& state, const Optimizer& optimizer, const Counters& counters,
                   const ScriptState& script)
    : m_content(std::make_shared<Content>()) {
    const RunConfig& config = state.config;
    Content& content = *m_content;
    content.tag = script.tag.empty() ? tagOfStep(counters.steps) : script.tag;
    if (!isPlainName(content.tag))
        refuse("the tag '{}' is no plain name of a folder", content.tag);
    content.rank = state.world.rank();
    content.model = config.model;
    content.moe = config.moe;
    content.request = saveRequestOf(config);

    const ExtraState extra = optimizer.extraState();
    Describer described(state, extra, script.withoutFrozen);
    content.layout = described.layout;
    content.layout->tag = content.tag;
    describeProgress(content.layout->state, state, optimizer.counter(), counters);
    addScriptState(content.layout->state, script);
    content.scriptFiles = script.files;
    content.memory = std::move(described.memory);
    content.trained = described.trained;
    content.besideComputing = besideComputing(state.device);
    content.local = extra.local;

    const Traffic& traffic = state.world.traffic();
    content.values = Json::Object{{"step", counters.steps},           {"ranks", state.world.size()},
                                  {"stage", config.zero.stage},       {"optimizer", toJson(config.optimizer.kind)},
                                  {"optimizer_state", extra.values},  {"bytes_sent", traffic.trainingBytes},
                                  {"other_bytes", traffic.otherBytes}};
    if (config.precision == Precision::Fp16)
        content.values.set("loss_scaler", toJson(counters.scaler));
    if (!script.ofRank.isNull())
        content.values.set("script", script.ofRank);
}

void Snapshot::copyValues() {
    Content& content = *m_content;
    const Plan& plan = content.plan.emplace(content.layout, proposeReshape(*content.layout, content.request));
    // Only what goes into this rank's files is copied.
    std::set<FileId> sources;
    for (FileId file = 0; file < std::ssize(plan.target().layout.files); ++file) {
        if (writerOf(plan, file, content.moe) != content.rank)
            continue;
        content.files.push_back(file);
        for (const Fill& fill : plan.fillsOf(file))
            fill.content->replicas.front().front().placement.forEachPiece(
                [&](const Piece& piece) { sources.insert(piece.address.file); });
    }
    std::vector<at::Tensor*> copied;
    for (const FileId source : sources)
        copied.push_back(&content.memory[source]);
    for (NamedTensor& named : content.local)
        copied.push_back(&named.tensor);
    content.besideComputing([&] { copyToHost(copied); });
    const auto store = std::make_shared<MemoryStore>();
    for (const FileId source : sources) {
        const at::Tensor& values = content.memory[source];
        File& file = content.layout->files[source];
        file.location =
            store->lend(std::to_string(source), {static_cast<const std::byte*>(values.data_ptr()), values.nbytes()});
        file.stamp = file.location.stamp();
    }
}

void Snapshot::requireFinite(const RunConfig& config) const {
    const Content& content = *m_content;
    const auto require = [&, step = content.values["step"].integer()](bool isFinite, const std::string& name) {
        if (!isFinite)
            fail("{}",
                 describeDivergence(
                     config, step, fmt::format("step {} was not saved, as the state of {} is not finite", step, name)));
    };
    for (std::size_t at = 0; at < content.memory.size(); ++at) {
        // An attention mask may hold infinities.
        const at::Tensor& values = content.memory[at];
        if (const File& file = content.layout->files[at]; !file.location.empty())
            require(allFinite(values) || (at >= content.trained && !values.isnan().any().item<bool>()), file.name);
    }
    for (const auto& [name, tensor] : content.local)
        require(allFinite(tensor), name);
}

const std::string& Snapshot::tag() const {
    return m_content->tag;
}

void Snapshot::write(const fs::path& folder, Task& task) const {
    const Content& content = *m_content;
    const fs::path hidden = hiddenFolder(folder, content.tag);
    fs::create_directories(hidden / content.tag);
    writeFiles(content.plan.value(), content.files, hidden, {.memory = Index{32} << 20}, task);
    SideFile::write(SideFile::pathIn(hidden / content.tag, content.rank), content.local, content.values);
    if (content.rank == 0) {
        writeModelFiles(content.model, hidden / content.tag);
        for (const auto& [name, text] : content.scriptFiles)
            replaceFile(hidden / content.tag / name, text);
    }
    syncPath(hidden / content.tag);
}

fs::path Snapshot::hiddenFolder(const fs::path& folder, const std::string& tag) {
    return folder / fmt::format(".{}{}", tag, hiddenSuffix);
}

void Snapshot::publish(const fs::path& folder, const std::string& tag, bool updatesLatest) {
    const fs::path hidden = hiddenFolder(folder, tag);
    Staging staging(folder / tag);
    fs::rename(hidden / tag, staging.output());
    staging.commit(replacingCheckpoint({}), true);
    tryToRemove(hidden);
    requireWhole(openCheckpoint(folder / tag));
    if (updatesLatest)
        replaceFile(folder / "latest", tag);
}

void Snapshot::setAside(const fs::path& folder, const std::string& tag, const fs::path& aside) {
    const fs::path hidden = hiddenFolder(folder, tag);
    fs::remove_all(aside);
    fs::rename(hidden, aside);
}

void Snapshot::discardUnpublished(const fs::path& folder) {
    std::error_code missing;
    for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder, missing), {}))
        if (path.string().ends_with(hiddenSuffix))
            tryToRemove(path);
}

void Snapshot::prune(const fs::path& folder, const std::string& tag, Index keep) {
    std::vector<std::string> older;
    for (const auto& [step, name] : tagsByStep(folder))
        if (naturalLess(name, tag))
            older.push_back(name);
    for (Index at = 0; at < std::ssize(older) - (keep - 1); ++at) {
        // The folder is hidden first, so that no half of it is ever seen.
        const fs::path hidden = hiddenFolder(folder, older[at] + "-old");
        std::error_code stays;
        fs::rename(folder / older[at], hidden, stays);
        tryToRemove(hidden);
    }
}

} // namespace shardscope::training
