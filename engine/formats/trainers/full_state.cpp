#include "engine/formats/trainers/full_state.h"

#include "engine/formats/common/full_state_dicts.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// A model by itself is an export, which nothing resumes from.
bool holdsResumeState(const Listing& listing) {
    return listing.chosen.empty() && std::ranges::any_of(listing.files, [](const auto& file) {
               return file.first == "optimizer.pt" || file.first == "optimizer.bin" || randomStateRankOf(file.first);
           });
}

class FullStateWriter {
public:
    explicit FullStateWriter(TargetBuilder& builder)
        : m_builder(builder), m_source(builder.source), m_isPlain(builder.target.layout.format == plainFormat) {}

    void run() {
        m_builder.target.layout.topology.dp = m_builder.reshape.dp.value_or(m_source.topology.dp);
        m_builder.require(m_isPlain ? "one process or DDP, at any world size"
                                    : "FSDP with state_dict_type FULL_STATE_DICT, at any world size");
        if (changesNothing()) {
            for (const File& file : m_source.files)
                if (file.status == FileStatus::Ok)
                    m_builder.addCheckedCopy(file);
            return;
        }
        m_builder.requireFullTensors();
        m_isPlain ? addSafetensorsModel() : addTorchModel();
        addOptimizer();
        nameOwnKeys();
    }

private:
    /// The files do not depend on the number of ranks. A copy also keeps what has no layout, such as 8-bit moments.
    bool changesNothing() const {
        const ReshapeRequest& request = m_builder.reshape;
        return m_source.format == m_builder.target.layout.format && request.source.names.empty() &&
               request.source.base.empty() && request.like.empty() && request.precision.empty() && !m_source.edits;
    }

    std::vector<const Tensor*> modelTensors() const {
        std::vector<const Tensor*> tensors;
        for (const Tensor& tensor : m_source.tensors)
            if (tensor.kind != TensorKind::Nameless && tensor.bestWeights())
                tensors.push_back(&tensor);
        if (tensors.empty())
            refuse("this checkpoint holds no weights");
        return tensors;
    }

    /// The groups and the scheduler have files of their own, and must not seem to be there if those are lost.
    std::string ownMetadataText() const {
        OwnMetadata own = ownMetadataOf(m_source, true);
        own.groups.clear();
        own.scheduler = {};
        return toText(toJson(own));
    }

    /// Accelerate refuses a file that has a tied weight under more than one name.
    void addSafetensorsModel() {
        std::vector<const Tensor*> tensors = modelTensors();
        // Wider types go first, which keeps every tensor aligned.
        std::ranges::stable_sort(tensors, std::greater(), [](const Tensor* tensor) {
            return std::max(bitsOf(tensor->bestWeights()->dtype), 8);
        });
        const bool isAdapter = !m_source.files.empty() && m_source.files.front().name.starts_with("adapter_model.");
        const FileId file = m_builder.addFile(isAdapter ? "adapter_model.safetensors" : "model.safetensors");
        std::vector<SafetensorsEntry> entries;
        for (const Tensor* tensor : tensors) {
            const Content& weights = *tensor->bestWeights();
            const Address address{file, static_cast<std::int32_t>(entries.size())};
            m_builder.addPart(*tensor, weights.role, weights.dtype, 0,
                              {fullSlice(tensor->shape), Placement::single(elementsOf(tensor->shape), address)});
            entries.push_back({tensor->name, weights.dtype, tensor->shape});
        }
        m_builder.appendSafetensors(file, entries,
                                    {{"format", "pt"}, {std::string(ownMetadataKey), ownMetadataText()}});
        std::vector<std::string> extras;
        for (const auto& [name, value] : m_source.state.moduleExtras)
            extras.push_back(name.string());
        if (!extras.empty())
            m_builder.warn("entries of the model that are no tensors are not written: " + joinFirst(extras));
    }

    void addTorchModel() {
        const FileId file = m_builder.addFile(std::string(fsdpFullModelFile));
        const py::Value root = addModuleStateDict(m_builder, file);
        // The metadata is an attribute, so that `load_state_dict` does not take it for a tensor.
        root.node()->call->state = py::makeDict({{std::string(ownMetadataKey), ownMetadataText()}});
        m_builder.appendArchive(file, root);
    }

    void addOptimizer() {
        const std::vector<ParameterGroup>& groups = m_source.state.groups;
        // The ledger names the state that this leaves out.
        if (groups.empty() || std::ranges::count(m_source.tensors, TensorKind::Nameless, &Tensor::kind) > 0)
            return;
        const bool isOfTrainer = !m_source.trainer || m_source.trainer->kind != TrainerKind::Accelerate;
        const FileId file = m_builder.addFile(m_isPlain && isOfTrainer ? "optimizer.pt" : "optimizer.bin");
        m_builder.appendArchive(file, addOptimizerStateDict(m_builder, file, !m_isPlain, m_isPlain));
        for (std::size_t index = 0; index < groups.size(); ++index) {
            const py::Value& saved = groups[index].hyperparameters;
            if (std::optional<Finding> unknown =
                    unknownHyperparameters(saved, hyperparametersOf(m_builder, saved, index)))
                addObstacle(std::move(*unknown));
        }
        if (auto unproven = unprovenGroups(m_source, true, m_isPlain ? GroupEvidence::Order : GroupEvidence::Members))
            addObstacle(std::move(*unproven));
        m_builder.require(fmt::format("{}, with the same parameters{}", counted(std::ssize(groups), "optimizer group"),
                                      m_isPlain ? " in the same order" : ""));
    }

    /// PyTorch's optimizers load as DeepSpeed does, whose name the shared findings have.
    void addObstacle(Finding obstacle) {
        constexpr std::string_view loader = "DeepSpeed";
        if (const std::size_t at = obstacle.message.find(loader); at != std::string::npos)
            obstacle.message.replace(at, loader.size(), "PyTorch");
        if (std::ranges::count(m_builder.target.obstacles, obstacle.code, &Finding::code) == 0)
            m_builder.target.obstacles.push_back(std::move(obstacle));
    }

    /// The ledger names the tensors among them.
    void nameOwnKeys() {
        const py::Value own = m_source.state.other.without(
            {"ds_config", "global_samples", "skipped_steps", "sparse_tensor_module_names", "step"});
        std::vector<std::string> keys;
        for (const auto& [key, value] : own.items())
            if (key.isString() && !value.isNone())
                keys.push_back(key.string());
        if (!keys.empty())
            m_builder.warn("the output has no place for the run's own keys: " + joinFirst(keys));
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    bool m_isPlain;
};

} // namespace

bool recognisesFsdpFull(const Listing& listing) {
    return listing.has(fsdpFullModelFile) && holdsResumeState(listing);
}

bool recognisesPlain(const Listing& listing) {
    return std::ranges::any_of(exportedModelFiles, [&](std::string_view name) { return listing.has(name); }) &&
           holdsResumeState(listing);
}

void writeFullState(TargetBuilder& builder) {
    FullStateWriter(builder).run();
}

} // namespace shardscope
