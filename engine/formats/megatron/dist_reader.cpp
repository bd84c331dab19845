// Megatron's torch_dist stacks layers and experts on leading axes. Each becomes a tensor with the model's own name.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/dist_optimizer.h"
#include "engine/formats/megatron/groups.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/support/text.h"

#include <numeric>
#include <unordered_set>

namespace shardscope::megatron {
namespace {

using dcp::Chunk;
using dcp::Entry;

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

std::string withNumbers(const std::vector<std::string>& parts, const Shape& numbers) {
    std::string name = parts.front();
    for (std::size_t axis = 0; axis + 1 < parts.size(); ++axis)
        name += std::to_string(numbers[axis]) + parts[axis + 1];
    return name;
}

/// Counts the tensor ranks by the columns that the chunks of a row-parallel layer start at.
Index tensorRanksOf(const std::vector<Entry>& entries, std::string_view ending) {
    std::set<Index> columns;
    for (const Entry& entry : entries)
        if (entry.key.ends_with(ending) && !entry.originalShape && !entry.shape.empty())
            for (const Chunk& chunk : entry.chunks)
                columns.insert(chunk.box.offset.back());
    return std::ssize(columns);
}

class DistReader {
public:
    DistReader(LayoutBuilder& builder, const std::vector<Entry>& entries)
        : m_builder(builder), m_entries(entries), m_state(builder.layout.state) {
        for (const Entry& entry : entries)
            m_keys.insert(entry.key);
    }

    void run() {
        const py::Value common = loadCommonState();
        readCommonState(m_builder, common, *m_details);
        m_details->stackedLayers.emplace();
        std::vector<std::pair<const Entry*, std::string>> states;
        for (const Entry& entry : m_entries) {
            const std::size_t state = entry.key.find("optimizer.state.");
            if (m_nameless.take(entry) || isSecondKey(entry))
                continue;
            if (!entry.dtype)
                addObject(entry);
            else if (state != std::string::npos)
                states.emplace_back(&entry, entry.key.substr(state + std::string_view("optimizer.state.").size()));
            else
                add(entry, entry.key, role::weight);
        }
        for (const auto& [entry, key] : states)
            if (const std::string own = key.substr(0, key.find('.')); own.size() < key.size() && own != "step")
                add(*entry, key.substr(own.size() + 1), roleOfState(own));
        if (common["content_metadata"]["singleton_local_shards"].truth())
            m_details->stackedLayers.reset();
        sortByLayer();
        readDegrees();
        if (!states.empty())
            leaveOutEncodedState();
        m_nameless.attach(*m_details);
        readOptimizers(optimizersIn(common["optimizer"]));
        m_builder.layout.details = m_details;
    }

private:
    py::Value loadCommonState() const {
        py::Value common;
        if (m_builder.listing.has(commonFile))
            common = m_builder.loadTorch(m_builder.expect(std::string(commonFile)));
        for (const Entry& entry : m_entries)
            if (common.isNone() && entry.key.starts_with("common_state/"))
                common = objectIn(entry);
        if (m_builder.listing.has(backendFile))
            m_builder.parse(m_builder.expect(std::string(backendFile)),
                            [](const ByteSource& source) { parseJson(source.location().readText(), "it"); });
        return common;
    }

    /// Our outputs list a norm's chunks under the key of each kind of layers.
    bool isSecondKey(const Entry& entry) {
        return entry.dtype && !entry.chunks.empty() &&
               !m_places.emplace(plainNameOf(entry.key), entry.chunks.front().file, entry.chunks.front().bytes.begin)
                    .second;
    }

    void addObject(const Entry& entry) {
        const std::string key = entry.key.substr(0, entry.key.find('/'));
        if (key.ends_with(extraStateKey)) {
            addExtraState(entry, key);
        } else if (key == "rng_state" || key == "rerun_state_machine_state") {
            markRecordsOf(m_builder, entry, Record::Slack::Duplicate);
            if (key == "rng_state")
                m_details->rankStates.emplace_back(entry.key, entry.value());
        } else if (key != "common_state") {
            m_state.other.node()->items.emplace_back(entry.key, entry.value());
        }
    }

    /// The key ends like "/shard_3.1_4.8", with the numbers of the layer and the expert, and then how many there are.
    void addExtraState(const Entry& entry, const std::string& key) {
        const std::vector<std::string> words = split(entry.key.substr(key.size()), '_');
        const std::vector<std::string> parts = nameParts(key);
        Shape numbers;
        for (const std::string& word : words.size() == 3 ? split(words[1], '.') : std::vector<std::string>())
            numbers.push_back(parseIndex(word).value_or(0));
        keepExtraState(m_state, numbers.size() + 1 < parts.size() ? entry.key : withNumbers(parts, numbers),
                       objectIn(entry));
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
        if (parts.front().ends_with("layers."))
            m_details->stackedLayers->insert(parts.front());
        const Shape counts(full.begin(), full.begin() + stacked);
        Shape shape(full.begin() + stacked, full.end());
        const Index shift = isSecondHalf ? shape.front() : 0;
        if (isHalf)
            shape.front() = checkedMultiply(shape.front(), 2);
        const auto replicaAt = [&](const Shape& numbers) -> Replica& {
            const std::string name = withNumbers(parts, numbers);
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
                                                          : dcp::placementOf(m_builder, chunk, local)});
            }
        }
    }

    /// Places the part of a flattened chunk that lies in one of its stacked tensors.
    Placement flatPart(const Entry& entry, const Chunk& chunk, Index position, Index count) const {
        const Placement full = dcp::placementOf(m_builder, chunk);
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

    void readDegrees() const {
        const py::Value& args = m_state.other["args"];
        Degrees& degrees = m_details->degrees;
        degrees.tp = degreeIn(args, "tensor_model_parallel_size",
                              std::max<Index>(tensorRanksOf(m_entries, "linear_proj.weight"), 1));
        degrees.pp =
            degreeIn(args, "pipeline_model_parallel_size", std::max<Index>(m_nameless.ranks(false) / degrees.tp, 1));
        const Index ofExperts = tensorRanksOf(m_entries, "experts.experts.linear_fc2.weight");
        const bool hasExperts = ofExperts > 0 || args["num_experts"].truth();
        degrees.expertTp = degreeIn(hasExperts ? args : py::Value(), "expert_tensor_parallel_size",
                                    ofExperts > 0 ? ofExperts : degrees.tp);
        degrees.ep = degreeIn(args, "expert_model_parallel_size",
                              std::max<Index>(m_nameless.ranks(true) / degrees.expertTp / degrees.pp, 1));
        setTopology(m_builder.layout, degrees, m_builder.layout.topology.dp);
    }

    /// With some settings, what is saved under the name of a parameter's state is not that state.
    void leaveOutEncodedState() const {
        const py::Value& args = m_state.other["args"];
        const auto hasOtherMaster = [&](const Tensor& tensor) {
            const Content* master = tensor.find(role::master);
            return master && tensor.find(role::weight) &&
                   (!isFloating(master->dtype) ||
                    m_builder.roundsTo(tensor, *master, *tensor.find(role::weight)) == false);
        };
        std::deque<Tensor>& tensors = m_builder.tensors.all();
        const bool hasRemainders =
            args["use_precision_aware_optimizer"].truth() && !tensors.empty() && hasOtherMaster(tensors.front());
        if (!hasRemainders && !args["moe_mlp_glu_interleave_size"].truth() &&
            !args["moe_shared_expert_glu_interleave_size"].truth())
            return;
        for (Tensor& tensor : tensors)
            std::erase_if(tensor.contents, [](const Content& content) { return content.role != role::weight; });
        m_builder.report({.severity = Severity::Warning,
                          .code = std::string(finding::unreadState),
                          .message = hasRemainders
                                         ? "the precision-aware optimizer's state, whose masters are remainders"
                                         : "the optimizer's state, which interleaves the halves of gated layers"});
    }

    void readOptimizers(const py::List& inCommonState) const {
        const py::List optimizers = m_nameless.optimizers().empty() ? inCommonState : m_nameless.optimizers();
        const py::Value type = inCommonState.empty() ? py::Value() : inCommonState.front()["param_state_sharding_type"];
        m_builder.layout.flavour = type.isString() ? "torch_dist, " + type.string() : "torch_dist";
        if (!optimizers.empty()) {
            m_details->hasDistributedOptimizer = type.isString() || !m_nameless.optimizers().empty();
            readGradScaler(m_builder, optimizers.front()["grad_scaler"], *m_details);
        }
        readGroups(m_builder, optimizers);
    }

    LayoutBuilder& m_builder;
    const std::vector<Entry>& m_entries;
    TrainingState& m_state;
    std::unordered_set<std::string> m_keys;
    std::set<std::tuple<std::string, FileId, Index>> m_places;
    NamelessState m_nameless{m_builder};
    std::shared_ptr<Details> m_details = std::make_shared<Details>();
};

} // namespace

bool recognisesDist(const Listing& listing) {
    return dcp::recognises(listing) &&
           (listing.has(commonFile) ||
            (listing.has(backendFile) &&
             listing.files.find(backendFile)->second.readText().find("torch_dist") != std::string::npos));
}

void readDist(LayoutBuilder& builder) {
    DistReader(builder, dcp::readEntries(builder, "")).run();
}

} // namespace shardscope::megatron
