#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/ort/ort.h"
#include "engine/support/text.h"

namespace shardscope::ort {
namespace {

struct FileName {
    std::string prefix;
    int ranks = 1;
    bool isPartitioned = false;
    auto operator<=>(const FileName&) const = default;
};

FileName parseFileName(const std::string& name) {
    const std::string stem = name.substr(0, name.size() - extension.size());
    const std::size_t at = stem.rfind(".ZeRO.");
    const auto numbers = at == std::string::npos ? std::nullopt : matchNumbers(stem.substr(at), ".ZeRO.{}.{}");
    return numbers ? FileName{stem.substr(0, at), numbers->back() + 1, true} : FileName{stem};
}

/// Chooses the set that the named file is in, or else the most complete one.
FileName chooseFiles(const Listing& listing) {
    if (!listing.chosen.empty())
        return parseFileName(listing.chosen);
    std::map<FileName, int> counts;
    std::set<std::string> prefixes;
    for (const auto& [name, path] : listing.files) {
        if (name.ends_with(extension)) {
            ++counts[parseFileName(name)];
            prefixes.insert(parseFileName(name).prefix);
        }
    }
    if (prefixes.size() > 1)
        refuse("it holds {}; name a file of one: {}", counted(std::ssize(prefixes), "checkpoint"),
               joinFirst({prefixes.begin(), prefixes.end()}));
    return std::ranges::max_element(
               counts, {}, [](const auto& set) { return std::pair(set.second == set.first.ranks, set.second); })
        ->first;
}

struct Rank {
    FileId file = 0;
    NamedValues entries;
    /// The keys have no `_view_N`.
    std::unordered_map<std::string, const py::TensorView*> views;
    std::optional<Index> counter;
};

std::string withoutView(const std::string& name) {
    const std::size_t at = name.rfind("_view_");
    return at != std::string::npos && parseIndex(name.substr(at + 6)) ? name.substr(0, at) : name;
}

bool isOptimizerKey(const std::string& name) {
    return name == stepKey || name.starts_with("Moment_") || name.starts_with(updateCountPrefix);
}

class Reader {
public:
    explicit Reader(LayoutBuilder& builder) : m_builder(builder) {}

    void run() {
        load();
        rejectOtherSteps();
        const auto first =
            std::ranges::find_if(m_ranks, [&](const Rank& rank) { return m_builder.isIntact(rank.file); });
        if (first == m_ranks.end())
            return;
        findWeights();
        const auto expected = m_builder.layout.whole() ? decltype(partition({}, 1))()
                                                       : partition(floatingSizes(), static_cast<int>(m_ranks.size()));
        NamedGroup group{py::makeDict(), first->counter ? std::optional(*first->counter - 1) : std::nullopt};
        for (Tensor& tensor : m_builder.tensors.all()) {
            const auto shares = expected.find(tensor.name);
            if (addContents(tensor, shares == expected.end() ? sharesOf(tensor) : shares->second))
                group.members.push_back(tensor.name);
        }
        reportUnknownMoments();
        TrainingState& state = m_builder.layout.state;
        const py::Value root = m_builder.loadTorch(first->file);
        state.other = root.find("model") ? root.without({"model", ownMetadataKey}) : py::makeDict();
        state.step = group.step;
        if (root[ownMetadataKey].isString())
            applyOwnMetadata(m_builder, parseOwnMetadata(root[ownMetadataKey].string()));
        if (state.groups.empty() && !group.members.empty()) {
            addGroups(m_builder, {group});
            state.groupEvidence = GroupEvidence::None;
        }
        m_details->isLamb = first->views.contains(std::string(stepKey));
        m_builder.layout.flavour = fmt::format("{}{}",
                                               group.members.empty() ? "weights"
                                               : m_details->isLamb   ? "LAMB"
                                                                     : "Adam",
                                               m_isMixed ? ", mixed precision" : "");
        m_builder.layout.details = m_details;
    }

private:
    void load() {
        const FileName set = chooseFiles(m_builder.listing);
        m_builder.checkPlausible(set.ranks);
        m_details->prefix = set.prefix;
        m_builder.layout.topology = {.dp = set.ranks, .zeroStage = set.isPartitioned ? 1 : 0};
        std::vector<FileId> files;
        for (int rank = 0; rank < set.ranks; ++rank) {
            const bool isLoneRank = set.isPartitioned && set.ranks == 1;
            files.push_back(m_builder.expect(isLoneRank ? fmt::format("{}.ZeRO.0.0{}", set.prefix, extension)
                                                        : fileName(set.prefix, rank, set.ranks),
                                             rank));
            m_ranks.push_back({files.back()});
        }
        for (const auto& [name, path] : m_builder.listing.files)
            if (set.isPartitioned && name.ends_with(extension) && parseFileName(name).prefix == set.prefix &&
                !m_builder.isExpected(name))
                m_builder.addStray(name, fmt::format("it has {}, and ONNX Runtime would load this file with them",
                                                     counted(set.ranks, "rank")));
        m_builder.loadTorch(files, [&](std::size_t index, const py::Value& root) {
            Rank& rank = m_ranks[index];
            rank.entries = flattenStateDict(root.find("model") ? root["model"] : root);
            for (const auto& [name, value] : rank.entries) {
                if (!rank.views.emplace(withoutView(name), &value.tensor()).second)
                    refuse("it holds two pieces of {}", withoutView(name));
                if (name == stepKey || name.starts_with(updateCountPrefix))
                    rank.counter = std::max(rank.counter, stepOf(value));
            }
        });
    }

    void rejectOtherSteps() {
        std::vector<Index> counters;
        for (const Rank& rank : m_ranks)
            if (rank.counter && m_builder.isIntact(rank.file))
                counters.push_back(*rank.counter);
        const std::optional<Index> counter = counters.empty() ? std::nullopt : std::optional(mostCommon(counters));
        for (Rank& rank : m_ranks) {
            if (rank.counter && rank.counter != counter)
                m_builder.reject(rank.file, FileStatus::Stray, "mixed_step",
                                 fmt::format("is from step {}, and the other files from step {}", *rank.counter - 1,
                                             counter.value_or(1) - 1));
            rank.counter = counter;
        }
    }

    /// Pieces do not record their weight's shape; a full copy, in either precision, does.
    void findWeights() {
        for (const Rank& rank : m_ranks) {
            std::map<std::tuple<const py::Storage*, Index, Shape>, const Tensor*> seen;
            for (const auto& [key, value] : m_builder.isIntact(rank.file) ? rank.entries : NamedValues()) {
                if (isOptimizerKey(key) || withoutView(key) != key)
                    continue;
                m_isMixed |= key.ends_with(halfSuffix);
                const std::string name =
                    key.substr(0, key.size() - (key.ends_with(halfSuffix) ? halfSuffix.size() : 0));
                const py::TensorView& view = value.tensor();
                const Tensor*& same = seen[{view.storage.get(), view.offset, view.shape}];
                if (same && elementsOf(view.shape) > 0 && !m_builder.tensors.find(name))
                    m_builder.tensors.addAlias(name, *same);
                else
                    same = &m_builder.tensors.obtain(name, view.shape);
            }
        }
    }

    std::map<std::string, Index> floatingSizes() {
        std::map<std::string, Index> sizes;
        for (const Tensor& tensor : m_builder.tensors.all())
            for (const Rank& rank : m_ranks)
                if (const py::TensorView* view = find(rank, tensor.name);
                    (view && isFloating(view->dtype)) || find(rank, tensor.name + std::string(halfSuffix)))
                    sizes.emplace(tensor.name, elementsOf(tensor.shape));
        return sizes;
    }

    const py::TensorView* find(const Rank& rank, const std::string& key) const {
        const auto found = rank.views.find(key);
        return found == rank.views.end() || !m_builder.isIntact(rank.file) ? nullptr : found->second;
    }

    /// The number in `_view_N` is no position: pieces go in the order of their ranks.
    std::vector<Share> sharesOf(const Tensor& tensor) const {
        std::vector<Share> shares;
        for (int rank = 0; rank < std::ssize(m_ranks); ++rank) {
            if (const py::TensorView* view = find(m_ranks[rank], std::string(momentPrefixes[0].second) + tensor.name)) {
                const Index begin = shares.empty() ? 0 : shares.back().range.end;
                shares.push_back({rank, {begin, checkedAdd(begin, elementsOf(view->shape))}});
            }
        }
        if (!shares.empty() && shares.back().range.end > elementsOf(tensor.shape)) {
            m_builder.report(
                {.code = "overlap",
                 .message = fmt::format("the ranks hold {} moments for the {} of {}", shares.back().range.end,
                                        counted(elementsOf(tensor.shape), "element"), tensor.name),
                 .tensors = {tensor.name}});
            return {};
        }
        return shares;
    }

    void addCopies(Tensor& tensor, std::string_view role, const std::string& key) {
        for (const Rank& rank : m_ranks)
            if (const py::TensorView* view = find(rank, key); view && view->shape == tensor.shape)
                addFull(tensor, role, view->dtype, m_builder.placementOf(rank.file, *view));
    }

    /// Each range comes from its owner, who holds either just that range or the full tensor.
    void addOwned(Tensor& tensor, std::string_view role, const std::string& key, const std::vector<Share>& shares) {
        std::vector<Piece> pieces;
        std::optional<DType> dtype;
        for (const Share& share : shares) {
            const Rank& rank = m_ranks[share.rank];
            const py::TensorView* view = find(rank, key);
            const bool isFullTensor = view && elementsOf(view->shape) == elementsOf(tensor.shape);
            if (view && view->contiguous() && view->dtype == dtype.value_or(view->dtype) &&
                (isFullTensor || elementsOf(view->shape) == share.range.size())) {
                dtype = view->dtype;
                pieces.push_back({share.range, m_builder.addressOf(rank.file, *view)});
                pieces.back().address.element += isFullTensor ? share.range.begin : 0;
            } else if (!m_builder.isIntact(rank.file)) {
                pieces.push_back({share.range, {rank.file}});
            }
        }
        addFull(tensor, role, dtype.value_or(DType::F32), Placement::listed(std::move(pieces)));
    }

    /// Returns whether it is trained.
    bool addContents(Tensor& tensor, const std::vector<Share>& shares) {
        addCopies(tensor, role::weight, tensor.name + std::string(halfSuffix));
        const bool hasHalf = tensor.find(role::weight) != nullptr;
        // In mixed precision only the fp16 copies are gathered, so a rank's fp32 weight is stale where it is not the
        // owner.
        if (hasHalf && !shares.empty())
            addOwned(tensor, role::master, tensor.name, shares);
        else
            addCopies(tensor, hasHalf ? role::master : role::weight, tensor.name);
        for (const auto& [role, prefix] : momentPrefixes)
            if (!shares.empty())
                addOwned(tensor, role, std::string(prefix) + tensor.name, shares);
        return !shares.empty();
    }

    /// Before ONNX Runtime's PR 3639, LAMB named its moments after the gradients.
    void reportUnknownMoments() {
        std::set<std::string> unknown;
        for (const Rank& rank : m_ranks)
            for (const auto& [key, view] : rank.views)
                if (key.starts_with("Moment_") &&
                    !m_builder.tensors.find(key.substr(std::min(key.size(), momentPrefixes[0].second.size()))))
                    unknown.insert(key);
        if (!unknown.empty())
            m_builder.report({.severity = Severity::Warning,
                              .code = std::string(finding::unreadState),
                              .message = fmt::format("moments that are not named after a weight: {}",
                                                     joinFirst({unknown.begin(), unknown.end()}, 3))});
    }

    LayoutBuilder& m_builder;
    std::shared_ptr<Details> m_details = std::make_shared<Details>();
    std::vector<Rank> m_ranks;
    bool m_isMixed = false;
};

} // namespace

bool recognises(const Listing& listing) {
    return listing.chosen.empty()
               ? std::ranges::any_of(listing.files, [](const auto& file) { return file.first.ends_with(extension); })
               : listing.chosen.ends_with(extension);
}

void read(LayoutBuilder& builder) {
    Reader(builder).run();
}

} // namespace shardscope::ort
