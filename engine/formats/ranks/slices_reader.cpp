// This reads ranks' files of plain tensor-parallel slices. They do not say how they were cut, so split rules must.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/ranks/details.h"
#include "engine/formats/ranks/llama_params.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/layout/tensor_reader.h"
#include "engine/models/split_rules.h"
#include "engine/models/tensor_slices.h"
#include "engine/support/text.h"

#include <algorithm>
#include <deque>
#include <unordered_set>

namespace shardscope::ranks {
namespace {

class SlicesReader {
public:
    SlicesReader(LayoutBuilder& builder, Details& details)
        : m_builder(builder), m_layout(builder.layout), m_details(details) {}

    void run(const py::Value& firstRoot) {
        const py::Value first = firstRoot.isNone() ? firstRoot : stateDictIn(firstRoot, m_details.modelKey);
        readParams(first);
        const int ranks = m_layout.topology.tp = countRanks(first);
        const std::vector<FileId> files = expectSeries(m_builder, m_details.series.model, ranks);
        m_tables.resize(ranks);
        m_details.rests.resize(ranks);
        forEachRank(m_builder, files, [&](int rank, const py::Value& root) { readRank(rank, files[rank], root); });
        // Another rank's slices show what an unreadable file would hold.
        for (int rank = 0; rank < ranks && !first.isNone(); ++rank) {
            if (!m_builder.isIntact(files[rank])) {
                m_tables[rank] = {};
                addWeights(m_builder, m_tables[rank], files[rank], tensorsIn(first));
            }
        }
        m_details.ruleSettings = settingsFor(first);
        m_layout.flavour = m_params ? "Llama, with Meta's names" : "tensor-parallel slices";
        joinAll();
        if (m_params && m_unknown.empty() && m_layout.whole())
            checkParams();
        if (!m_params && !m_details.series.model.worldSize)
            m_builder.report({.severity = Severity::Note,
                              .code = "rank_count_unknown",
                              .message = fmt::format("nothing records the number of ranks, so these {} count as all",
                                                     counted(ranks, "file"))});
    }

private:
    static NamedValues tensorsIn(const py::Value& stateDict) {
        NamedValues entries = flattenStateDict(stateDict);
        std::erase_if(entries, [](const auto& entry) { return !entry.second.isTensor(); });
        return entries;
    }

    void readParams(const py::Value& first) {
        if (!m_builder.listing.has(llamaParamsFile) || (!first.isNone() && !first[llamaQueries].isTensor()))
            return;
        m_builder.parse(m_builder.expect(std::string(llamaParamsFile)), [&](const ByteSource& source) {
            m_params.emplace(source.location().readJson());
            m_details.params = m_params->json;
        });
        // Its sums are of the old files, so no output may carry it along.
        if (m_builder.listing.has(llamaChecklistFile))
            m_builder.parse(m_builder.expect(std::string(llamaChecklistFile)), [](const ByteSource&) {});
    }

    /// Every rank has the same number of heads, so one file shows how many ranks there were.
    int countRanks(const py::Value& first) const {
        const Shape queries = first[llamaQueries].isTensor() ? first[llamaQueries].tensor().shape : Shape();
        const Index rows = m_params ? m_params->heads * m_params->headWidth : 0;
        if (rows == 0 || queries.size() != 2 || queries[0] == 0 || rows % queries[0] != 0 ||
            rows / queries[0] > maxRanks)
            return m_details.series.model.size();
        return static_cast<int>(rows / queries[0]);
    }

    void readRank(int rank, FileId file, const py::Value& root) {
        std::string key;
        const py::Value stateDict = stateDictIn(root, key);
        const bool isFirst = m_details.stateDict.isNone();
        addWeights(m_builder, m_tables[rank], file, isFirst ? flattenStateDict(stateDict) : tensorsIn(stateDict));
        if (isFirst)
            m_details.stateDict = stateDict;
        if (key.empty())
            return;
        // What else has tensors is of this rank's slices too. It stays unread, and the ledger names it.
        py::Items rest;
        for (const auto& item : root.items())
            if (!holdsTensor(item.second) || (item.first.isString() && namesRandomState(item.first.string())))
                rest.push_back(item);
        m_details.rests[rank] = py::makeDict(std::move(rest));
        if (isFirst) {
            m_layout.state.other = m_details.rests[rank];
            m_layout.state.step = trainingStepOf(root);
        }
    }

    py::Value settingsFor(const py::Value& first) const {
        const py::Value attributes =
            first.kind() == py::Kind::Object ? first.node()->call->state.value_or(py::Value()) : py::Value();
        if (!m_params)
            return attributes[storedRulesKey].isString()
                       ? m_layout.state.other.with(storedRulesKey, attributes[storedRulesKey])
                       : m_layout.state.other;
        const Shape shape = first[llamaEmbedding].isTensor() ? first[llamaEmbedding].tensor().shape : Shape();
        if (shape.size() != 2)
            return m_params->ruleSettings(-1);
        if (m_tables.size() == 1)
            return m_params->ruleSettings(m_params->usualEmbeddingAxis(shape[0]));
        // The head is always cut by rows, so an embedding of its shape is too.
        const bool isLikeHead = first[llamaHead].isTensor() && first[llamaHead].tensor().shape == shape;
        return m_params->ruleSettings(shape[1] != m_params->width ? 1 : isLikeHead ? 0 : -1);
    }

    /// A rule that would join equal copies as if they were slices is wrong.
    SplitRule provenRule(const SplitRules& rules, const std::vector<const Tensor*>& slices,
                         TensorReader& reader) const {
        SplitRule rule = rules.ruleFor(*slices.front());
        // Some runs cut the embeddings that the family keeps whole, which the rows in the config then show.
        if (const Shape& held = slices.front()->shape;
            rule.split.kind == SplitKind::Replicated && rule.fullShape && held.size() == 2 && held != *rule.fullShape)
            rule.split = {.kind = SplitKind::Axis, .axis = held.front() == rule.fullShape->front() ? 1 : 0};
        if (rule.fullShape && slices.size() > 1 && joinSlices(slices, rule, {}).shape != *rule.fullShape)
            return {};
        if (rule.split.kind != SplitKind::Axis || rule.basis == SplitRule::Basis::Declared ||
            likenessOf(slices, reader) != Likeness::Equal)
            return rule;
        if (rule.basis == SplitRule::Basis::User)
            refuse(R"(the rule for {} cuts it, and the ranks hold the same values. Make it "replicated", or give it )"
                   R"("equal_slices": true)",
                   slices.front()->name);
        return {};
    }

    std::vector<const Tensor*> slicesOf(const std::string& name) {
        std::vector<const Tensor*> slices;
        for (TensorTable& table : m_tables)
            if (const Tensor* slice = table.find(name))
                slices.push_back(slice);
        if (slices.size() != m_tables.size() && m_layout.whole())
            m_builder.report({.code = "gap",
                              .message = fmt::format("{} is on {} of the {} tensor-parallel ranks", name, slices.size(),
                                                     m_tables.size()),
                              .tensors = {name}});
        return slices;
    }

    void joinAll() {
        std::vector<const Tensor*> firsts;
        std::unordered_set<std::string_view> seen;
        for (TensorTable& table : m_tables) {
            for (const Tensor& tensor : table.all()) {
                if (seen.insert(tensor.name).second)
                    firsts.push_back(&tensor);
                seen.insert(tensor.aliases.begin(), tensor.aliases.end());
            }
        }
        const SplitRules rules(m_details.ruleSettings, m_builder.options.rules, firsts, m_layout.model.get());
        if (m_layout.whole())
            rules.checkUserRules();
        SourceFiles files(m_layout);
        TensorReader reader(files);
        for (const Tensor* first : firsts) {
            const std::vector<const Tensor*> slices = slicesOf(first->name);
            const SplitRule rule = provenRule(rules, slices, reader);
            Tensor joined = m_tables.size() == 1 ? *first : joinSlices(slices, rule, rules.vocabularySize());
            if (joined.split && joined.split->kind == SplitKind::Unknown)
                m_unknown.push_back(joined.name);
            const std::vector<std::string> aliases = std::exchange(joined.aliases, {});
            Tensor& added = m_builder.tensors.obtain(joined.name, joined.shape);
            added = std::move(joined);
            for (const std::string& alias : aliases)
                m_builder.tensors.addAlias(alias, added);
        }
        if (!m_unknown.empty())
            m_builder.report({.severity = Severity::Warning,
                              .code = std::string(finding::missingRule),
                              .message = fmt::format(
                                  "no split rule joins the tensor-parallel slices of {}, so they are shown stacked",
                                  joinFirst(m_unknown, 3)),
                              .advice = "Give --rules; `merge` prints a rule file to fill in.",
                              .tensors = m_unknown});
    }

    void checkParams() {
        const std::vector<std::string> faults =
            m_params->faultsOf([&](const std::string& name) { return m_builder.tensors.find(name); });
        if (!faults.empty())
            m_builder.report(
                {.code = "config_mismatch",
                 .message = fmt::format("the files do not fit {}: {}", llamaParamsFile, joinFirst(faults, 3)),
                 .advice = "Check that all the files are of one model."});
    }

    LayoutBuilder& m_builder;
    Layout& m_layout;
    Details& m_details;
    std::optional<LlamaParams> m_params;
    std::deque<TensorTable> m_tables;
    std::vector<std::string> m_unknown;
};

} // namespace

void readSlices(LayoutBuilder& builder, Details& details, const py::Value& firstRoot) {
    SlicesReader(builder, details).run(firstRoot);
}

} // namespace shardscope::ranks
