// Megatron's torch_dist stacks layers and experts on leading axes. Each becomes a tensor with the model's own name.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/entries.h"
#include "engine/support/text.h"

#include <numeric>
#include <unordered_set>

namespace shardscope::dcp {
namespace {

/// Cuts a key at the places where the stacked numbers belong.
std::vector<std::string> nameParts(const std::string& key) {
    const std::vector<std::string> words = split(key, '.');
    std::vector<std::string> parts(1);
    for (std::size_t i = 0; i < words.size(); ++i) {
        const bool isExperts = i > 0 && words[i] == "experts" && words[i - 1] == "experts";
        parts.back() += (i > 0 ? "." : "") + (isExperts ? "local_experts" : words[i]);
        if ((isExperts || words[i] == "layers") && i + 1 < words.size() && !parseIndex(words[i + 1])) {
            parts.back() += '.';
            parts.emplace_back();
        }
    }
    return parts;
}

class MegatronReader {
public:
    MegatronReader(LayoutBuilder& builder, const std::vector<Entry>& entries)
        : m_builder(builder), m_entries(entries), m_state(builder.layout.state) {
        for (const Entry& entry : entries)
            m_keys.insert(entry.key);
    }

    void run() {
        readCommonState();
        std::vector<std::pair<const Entry*, std::string>> states;
        bool hasNameless = false;
        for (const Entry& entry : m_entries) {
            const std::size_t state = entry.key.find("optimizer.state.");
            if (entry.key.find("optimizer.distributed.") != std::string::npos)
                hasNameless = true;
            else if (!entry.dtype)
                addObject(entry);
            else if (state != std::string::npos)
                states.emplace_back(&entry, entry.key.substr(state + std::string_view("optimizer.state.").size()));
            else
                add(entry, entry.key, role::weight);
        }
        for (const auto& [entry, key] : states) {
            const std::string role = key.substr(0, key.find('.'));
            if (role.size() < key.size() && role != "step")
                add(*entry, key.substr(role.size() + 1), role == "fp32_param" || role == "param" ? role::master : role);
        }
        if (hasNameless)
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadState),
                 .message = "the distributed optimizer's masters and moments, which are saved in buffers without names",
                 .advice = "Megatron saves them by name with --dist-ckpt-optim-fully-reshardable."});
        sortByLayer();
        readTopology();
        addGroup();
    }

private:
    void readCommonState() {
        py::Value common =
            m_builder.listing.has("common.pt") ? m_builder.loadTorch(m_builder.expect("common.pt")) : py::Value();
        for (const Entry& entry : m_entries)
            if (common.isNone() && entry.key.starts_with("common_state/") && entry.value().isSequence() &&
                entry.value().truth())
                common = entry.value().elements().front();
        if (m_builder.listing.has("metadata.json"))
            m_builder.parse(m_builder.expect("metadata.json"),
                            [](const ByteSource& source) { parseJson(source.location().readText(), "it"); });
        if (common.isMapping())
            m_state.other = common.without({"optimizer", "opt_param_scheduler"});
        m_optimizer = common["optimizer"];
        m_state.scheduler = common["opt_param_scheduler"];
        m_state.step = trainingStepOf(common);
    }

    void addObject(const Entry& entry) {
        if (entry.key.find("_extra_state") != std::string::npos)
            m_state.moduleExtras.emplace_back(entry.key, entry.value());
        else if (!entry.key.starts_with("common_state/"))
            m_state.other.node()->items.emplace_back(entry.key, entry.value());
    }

    /// Returns the box of the true tensor that a flattened chunk is a range of.
    static Box unflattened(const Entry& entry, const Chunk& chunk) {
        const Shape& shape = *entry.originalShape;
        if (shape.size() + 1 != entry.shape.size())
            refuse("{} is flattened in an unknown way", entry.key);
        Box box = fullBox(shape);
        for (std::size_t axis = 0; axis < shape.size(); ++axis) {
            if (chunk.box.size[axis] != 1 || shape[axis] % entry.shape[axis] != 0)
                refuse("{} is flattened in an unknown way", entry.key);
            box.size[axis] = shape[axis] / entry.shape[axis];
            box.offset[axis] = chunk.box.offset[axis] * box.size[axis];
        }
        if (elementsOf(box.size) != entry.shape.back())
            refuse("{} is flattened in an unknown way", entry.key);
        return box;
    }

    void add(const Entry& entry, std::string key, std::string_view role) {
        // The halves of a gated layer may be stored apart, as KEY_w and KEY_v.
        const std::string stem = entry.key.substr(0, entry.key.size() - std::min<std::size_t>(entry.key.size(), 2));
        const bool isHalf = (key.ends_with("_w") || key.ends_with("_v")) && m_keys.contains(stem + "_w") &&
                            m_keys.contains(stem + "_v");
        const bool isSecondHalf = isHalf && key.ends_with("_v");
        key.resize(key.size() - (isHalf ? 2 : 0));
        const std::vector<std::string> parts = nameParts(key);
        const Shape& full = entry.originalShape ? *entry.originalShape : entry.shape;
        const auto stacked = std::ssize(parts) - 1;
        if (stacked + (isHalf ? 1 : 0) > std::ssize(full) ||
            elementsOf({full.begin(), full.begin() + stacked}) > 1'000'000)
            refuse("{} has the shape {}, which does not fit its stacked layers", entry.key, formatShape(full));
        const Shape counts(full.begin(), full.begin() + stacked);
        Shape shape(full.begin() + stacked, full.end());
        const Index shift = isSecondHalf ? shape.front() : 0;
        if (isHalf)
            shape.front() = checkedMultiply(shape.front(), 2);
        const auto replicaAt = [&](const Shape& numbers) -> Replica& {
            std::string name = parts.front();
            for (std::size_t axis = 0; axis < numbers.size(); ++axis)
                name += std::to_string(numbers[axis]) + parts[axis + 1];
            Content& content = m_builder.tensors.obtain(name, shape).content(role, *entry.dtype);
            if (content.dtype != entry.dtype)
                refuse("the halves of {} have different types", name);
            content.replicas.resize(1);
            return content.replicas.front();
        };
        for (Index position = 0; position < elementsOf(counts); ++position)
            replicaAt(unflatten(position, counts));
        for (const Chunk& chunk : entry.chunks) {
            const Box box = entry.originalShape ? unflattened(entry, chunk) : chunk.box;
            Box inner{{box.offset.begin() + stacked, box.offset.end()}, {box.size.begin() + stacked, box.size.end()}};
            if (isHalf)
                inner.offset.front() += shift;
            const Shape held(box.size.begin(), box.size.begin() + stacked);
            for (Index position = 0; position < elementsOf(held); ++position) {
                const Shape local = unflatten(position, held);
                Shape numbers = local;
                std::ranges::transform(local, box.offset, numbers.begin(), std::plus());
                replicaAt(numbers).push_back(
                    {boxSlice(inner), entry.originalShape ? flatPart(entry, chunk, position, elementsOf(inner.size))
                                                          : placementOf(m_builder, chunk, local)});
            }
        }
    }

    /// Places the part of a flattened chunk that lies in one of its stacked tensors.
    Placement flatPart(const Entry& entry, const Chunk& chunk, Index position, Index count) const {
        const Placement full = placementOf(m_builder, chunk);
        if (!full.strides().empty())
            refuse("a flattened chunk of {} is not contiguous", entry.key);
        const Index first = chunk.box.offset.back() - position * count;
        std::vector<Piece> pieces;
        full.forEachPiece([&](Piece piece) {
            piece.range = intersect(Range{first, first + piece.range.size()}, Range{0, count});
            piece.address.element += piece.range.begin - first;
            pieces.push_back(piece);
        });
        return Placement::listed(std::move(pieces));
    }

    /// Stacked keys give all layers of one kind in a row. The model has them layer by layer.
    void sortByLayer() {
        std::vector<Tensor> tensors(std::make_move_iterator(m_builder.tensors.all().begin()),
                                    std::make_move_iterator(m_builder.tensors.all().end()));
        std::map<std::string, std::size_t> firstOfStack;
        std::vector<std::pair<std::pair<std::size_t, Index>, Tensor*>> keyed;
        for (Tensor& tensor : tensors) {
            const std::size_t at = tensor.name.find("layers.");
            const std::size_t first =
                at == std::string::npos
                    ? keyed.size()
                    : firstOfStack.try_emplace(tensor.name.substr(0, at), keyed.size()).first->second;
            keyed.push_back(
                {{first, at == std::string::npos ? 0 : parseIndex(split(tensor.name.substr(at), '.')[1]).value_or(0)},
                 &tensor});
        }
        std::ranges::stable_sort(keyed, {}, [](const auto& each) { return each.first; });
        m_builder.tensors = {};
        for (const auto& [key, tensor] : keyed) {
            Tensor& added = m_builder.tensors.obtain(tensor->name, tensor->shape);
            added = std::move(*tensor);
        }
    }

    void readTopology() const {
        Topology& topology = m_builder.layout.topology;
        Index tp = 1;
        for (const Entry& entry : m_entries) {
            std::set<Index> columns;
            for (const Chunk& chunk : entry.chunks)
                if (entry.key.ends_with("linear_proj.weight") && !entry.originalShape && !entry.shape.empty())
                    columns.insert(chunk.box.offset.back());
            tp = std::max(tp, std::ssize(columns));
        }
        const py::Value& args = m_state.other["args"];
        tp = std::clamp<Index>(stepOf(args["tensor_model_parallel_size"]).value_or(tp), 1, maxRanks);
        const Index pp = std::clamp<Index>(stepOf(args["pipeline_model_parallel_size"]).value_or(1), 1, maxRanks);
        if (topology.dp % (tp * pp) == 0)
            topology = {static_cast<int>(topology.dp / (tp * pp)), static_cast<int>(tp), static_cast<int>(pp)};
        m_builder.layout.flavour = "torch_dist";
    }

    /// Megatron does not record which parameters are in which of the optimizer's groups.
    void addGroup() const {
        const py::Value& saved =
            (m_optimizer.find("optimizer") ? m_optimizer["optimizer"] : m_optimizer)["param_groups"];
        NamedGroup group{saved.isSequence() && saved.truth() ? saved.elements().front().without({"params"})
                                                             : py::makeDict()};
        group.step = group.hyperparameters.find("step") ? stepOf(group.hyperparameters["step"]) : m_state.step;
        for (const Tensor& tensor : m_builder.tensors.all())
            if (std::ranges::any_of(tensor.contents,
                                    [](const Content& content) { return content.role != role::weight; }))
                group.members.push_back(tensor.name);
        if (group.members.empty())
            return;
        if (saved.isSequence() && saved.elements().size() > 1) {
            group.hyperparameters = group.hyperparameters.without({"lr", "weight_decay", "lr_mult", "wd_mult"});
            m_builder.report({.severity = Severity::Warning,
                              .code = "groups_unknown",
                              .message = fmt::format("the members of the optimizer's {} groups are not recorded, so "
                                                     "no parameter's learning rate and weight decay are known",
                                                     saved.elements().size())});
        }
        addGroups(m_builder, {group});
        m_state.groupEvidence = GroupEvidence::None;
    }

    LayoutBuilder& m_builder;
    const std::vector<Entry>& m_entries;
    TrainingState& m_state;
    std::unordered_set<std::string> m_keys;
    py::Value m_optimizer;
};

} // namespace

void readMegatron(LayoutBuilder& builder, const std::vector<Entry>& entries) {
    MegatronReader(builder, entries).run();
}

} // namespace shardscope::dcp
