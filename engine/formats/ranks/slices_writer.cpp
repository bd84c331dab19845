// This writes one plain state dict for each tensor-parallel rank.

#include "engine/formats/common/target_builder.h"
#include "engine/formats/ranks/details.h"
#include "engine/formats/ranks/llama_params.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/models/model.h"
#include "engine/models/split_rules.h"
#include "engine/models/tensor_slices.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

class SlicesWriter {
public:
    explicit SlicesWriter(TargetBuilder& builder)
        : m_builder(builder), m_source(builder.source), m_ranks(builder.reshape.tp.value_or(m_source.topology.tp)) {
        if (const auto* saved = dynamic_cast<const Details*>(m_source.details.get());
            saved && !saved->ruleSettings.isNone()) {
            m_details = *saved;
        } else {
            m_details.series.model = {"model_rank_<rank>.pt"};
            m_details.ruleSettings = m_source.state.other;
        }
        if (builder.target.layout.format == llamaFormat && m_source.format != llamaFormat) {
            m_details.series.model = {std::string(llamaPattern), 2};
            m_details.modelKey.clear();
        }
    }

    void run() {
        if (m_builder.reshape.dp > 1)
            refuse("--dp has no meaning for files of tensor-parallel slices, which every data-parallel rank loads");
        m_builder.requireFullTensors();
        m_builder.target.layout.topology.tp = m_ranks;
        addParams();
        cutTensors();
        for (int rank = 0; rank < m_ranks; ++rank)
            addRank(rank);
        m_builder.require(fmt::format("a tensor-parallel size of {}", m_ranks));
    }

private:
    void addParams() {
        if (m_details.params.isNull() && m_builder.target.layout.format != llamaFormat)
            return;
        const auto listed = std::ranges::find(m_source.files, llamaParamsFile, &File::name);
        const Location file = listed == m_source.files.end() ? m_source.folder / llamaParamsFile : listed->location;
        if (!file.isFile())
            refuse("Meta's format needs the model's {}, and there is no {}", llamaParamsFile, file.string());
        m_builder.addCopy(std::string(llamaParamsFile), file);
        if (std::ranges::count(m_source.files, llamaChecklistFile, &File::name) > 0)
            m_builder.warn(
                fmt::format("{} has the MD5 sums of the source's files, and is left out", llamaChecklistFile));
        if (m_source.format == llamaFormat || !m_details.params.isNull())
            return;
        const LlamaParams params(file.readJson());
        if (const auto faults = params.faultsOf([&](const std::string& name) { return m_source.find(name); });
            !faults.empty())
            refuse("the source is not the model of {} with Meta's names: {}", file.string(), joinFirst(faults, 3));
        m_details.ruleSettings =
            params.ruleSettings(params.usualEmbeddingAxis(m_source.find(llamaEmbedding)->shape[0]));
    }

    /// The model's config tells the heads where the files do not.
    py::Value settings() const {
        py::Value settings = m_details.ruleSettings;
        for (const std::string_view key : {"num_attention_heads", "num_key_value_heads"})
            if (m_source.model && m_source.model->config[key].isInteger() && !settings.find(key))
                settings = settings.with(key, m_source.model->config[key].integer());
        return settings;
    }

    void cutTensors() {
        const std::vector<const Tensor*> tensors = namedTensorsOf(m_source);
        const SplitRules rules(settings(), m_source.rules, tensors, m_source.model.get());
        rules.checkUserRules();
        rules.checkHeads(m_ranks);
        for (const Tensor* tensor : tensors) {
            if (!tensor->bestWeights())
                continue;
            Split split = tensor->split ? *tensor->split : rules.ruleFor(*tensor).split;
            if (split.kind == SplitKind::Unknown && m_ranks > 1)
                refuseMissingRules(m_source, m_source.rules);
            if (std::ssize(split.slices) != m_ranks)
                split = cutTensor(*tensor, split, m_ranks,
                                  split.vocabulary && !tensor->shape.empty()
                                      ? rules.paddedVocabulary(tensor->shape.front(), m_ranks)
                                      : 0);
            if (tensor->name == llamaEmbedding && split.kind == SplitKind::Axis && m_ranks > 1)
                m_builder.require(split.axis == 0 ? "an embedding that is cut by rows, as in Llama 3"
                                                  : "an embedding that is cut by columns, as in Llama 1 and 2");
            m_splits.emplace_back(tensor, std::move(split));
        }
    }

    void addRank(int rank) {
        const FileId file = m_builder.addFile(m_details.series.model.nameOf(rank, m_ranks), rank);
        py::Items items;
        for (const auto& [tensor, split] : m_splits) {
            const Content& weights = *tensor->bestWeights();
            const SlicePtr& slice = split.slices[rank];
            const TargetBuilder::Slot slot = m_builder.addSlot(file, weights.dtype, elementsOf(slice->shape));
            // The first rank gets all of a sum, and the others zeros.
            if (split.kind != SplitKind::Sum || rank == 0)
                m_builder.addPart(*tensor, weights.role, weights.dtype, split.kind == SplitKind::Axis ? 0 : rank,
                                  {slice, Placement::single(elementsOf(slice->shape), slot.address)});
            items.emplace_back(tensor->name, slot.view(split.shapes[rank]));
            for (const std::string& alias : tensor->aliases)
                items.emplace_back(alias, slot.view(split.shapes[rank]));
        }
        items.insert(items.end(), m_source.state.moduleExtras.begin(), m_source.state.moduleExtras.end());
        const py::Value stateDict = py::makeOrderedDict(std::move(items));
        // The rules are an attribute, so that `load_state_dict` does not take them for a tensor.
        if (const py::Value rules = m_source.rules.empty() ? m_details.ruleSettings[storedRulesKey] : m_source.rules;
            rules.isString() && !m_details.ruleSettings.find("embedding_axis"))
            stateDict.node()->call->state = py::makeDict({{std::string(storedRulesKey), rules}});
        m_builder.appendArchive(file, m_details.modelKey.empty() ? stateDict
                                                                 : m_details.rests[rank % m_details.rests.size()].with(
                                                                       m_details.modelKey, stateDict));
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    int m_ranks;
    Details m_details;
    std::vector<std::pair<const Tensor*, Split>> m_splits;
};

} // namespace

void writeSlices(TargetBuilder& builder) {
    SlicesWriter(builder).run();
}

} // namespace shardscope::ranks
