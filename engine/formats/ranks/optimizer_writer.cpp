// This writes `optimizer.state_dict()` as one rank of the loading job would.

#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/ranks/flat_units.h"
#include "engine/formats/ranks/shard_writer.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

std::vector<const Content*> momentsOf(const Tensor& tensor) {
    std::vector<const Content*> moments;
    for (const Content& content : tensor.contents)
        if (role::isMoment(content.role))
            moments.push_back(&content);
    return moments;
}

class OptimizerWriter {
public:
    explicit OptimizerWriter(ShardWriter& writer)
        : m_writer(writer), m_job(writer.job), m_builder(m_job.builder), m_source(m_builder.source),
          m_form(m_job.details.optimizer), m_share(writer.rank % m_job.mesh.shares()) {}

    py::Value run() {
        if (m_form.kind == OptimizerForm::Kind::Pieces)
            findPieces();
        py::List groups = m_form.groups.elements();
        std::vector<bool> isSettled(groups.size());
        py::Items states;
        for (const StateEntry& entry : m_form.entries) {
            const std::vector<const Tensor*> tensors = tensorsOf(entry);
            if (const std::optional<int> own = tensors.front()->group; own && !isSettled[entry.group]) {
                groups[entry.group] = groupLike(groups[entry.group], *own);
                isSettled[entry.group] = true;
            }
            if (const py::Value state = stateOf(entry, tensors); state.truth())
                states.emplace_back(entry.key, state);
        }
        return py::makeDict({{"state", py::makeDict(std::move(states))}, {"param_groups", py::makeList(groups)}});
    }

private:
    const Tensor& tensorNamed(const std::string& name) const {
        const Tensor* tensor = m_job.tensors.find(name);
        if (!tensor)
            refuse("the loading job's optimizer has {}, and the source has no such tensor", name);
        return *tensor;
    }

    std::vector<const Tensor*> tensorsOf(const StateEntry& entry) const {
        if (entry.member)
            return {&m_source.tensors[m_source.state.groups.at(entry.group).members.at(*entry.member)]};
        std::vector<const Tensor*> tensors;
        for (const std::string& name : entry.tensors)
            tensors.push_back(&tensorNamed(name));
        return tensors;
    }

    py::Value groupLike(const py::Value& saved, int own) const {
        py::Value group = hyperparametersOf(m_builder, m_source.state.groups[own].hyperparameters, own);
        for (const std::string_view key : {"params", "param_names"})
            if (saved.find(key))
                group = group.with(key, saved[key]);
        return group;
    }

    FlatParameter flatParameterOf(const FlatUnit& unit, Index alignment) const {
        std::vector<Index> sizes;
        for (const std::string& name : unit)
            sizes.push_back(elementsOf(tensorNamed(name).shape));
        return {sizes, alignment, m_job.mesh.shares()};
    }

    void findPieces() {
        for (const FlatUnit& unit : m_job.details.units) {
            for (const Index alignment : m_form.alignments) {
                const FlatParameter flat = flatParameterOf(unit, alignment);
                for (std::size_t index = 0; index < unit.size(); ++index)
                    if (const Range held = flat.heldBy(m_share, index);
                        m_pieces.try_emplace(unit[index], held).first->second != held)
                        refuse("where FSDP1 cuts {} at this size depends on the type that the job computes in, and "
                               "the files fit both 16 and 32 bits. Give --like with a checkpoint of the loading job",
                               unit[index]);
            }
        }
    }

    /// PyTorch's optimizers count their steps in a tensor.
    py::Items scalarsOf(const Tensor& tensor) const {
        py::Items items = scalarStateOf(m_source, tensor).items();
        for (auto& [key, value] : items) {
            if (key.string() == "step" && value.isNumber() && !m_job.details.shardings.contains(tensor.name)) {
                const auto step = static_cast<float>(value.number());
                value = py::makeLiteralTensor(DType::F32, {}, {reinterpret_cast<const char*>(&step), sizeof step});
            }
        }
        return items;
    }

    void addRun(const Tensor& tensor, const Content& moment, Range range, Address address) const {
        m_builder.addPart(tensor, moment.role, moment.dtype, m_writer.rank / m_job.mesh.shares(),
                          {fullSlice(tensor.shape), Placement::listed({{range, address}})});
    }

    py::Value addFlat(const StateEntry& entry, const std::vector<const Tensor*>& tensors, const Content& moment) const {
        const FlatParameter flat = flatParameterOf(entry.tensors, 1);
        const TargetBuilder::Slot slot =
            m_builder.addSlot(m_writer.file, moment.dtype, flat.share(), Record::Slack::Padding);
        for (std::size_t index = 0; index < tensors.size(); ++index)
            if (const Range held = flat.heldBy(m_share, index); !held.empty())
                addRun(*tensors[index], moment, held,
                       {m_writer.file, slot.address.record, flat.offsetIn(m_share, index)});
        return slot.view({flat.share()});
    }

    py::Value addPiece(const Tensor& tensor, const Content& moment, Range piece) const {
        const TargetBuilder::Slot slot = m_builder.addSlot(m_writer.file, moment.dtype, piece.size());
        addRun(tensor, moment, piece, slot.address);
        return slot.view(m_job.ranks() == 1 ? tensor.shape : Shape{piece.size()});
    }

    /// A flat parameter has one step, and one set of moments.
    void requireOneState(const std::vector<const Tensor*>& tensors) const {
        const Tensor& first = *tensors.front();
        for (const Tensor* other : tensors)
            if (!std::ranges::equal(momentsOf(first), momentsOf(*other), {}, &Content::role, &Content::role) ||
                stepOf(first.scalars["step"]) != stepOf(other->scalars["step"]))
                refuse("FSDP1 trains {} and {} as one flat parameter, and they were not stepped alike", first.name,
                       other->name);
    }

    py::Value stateOf(const StateEntry& entry, const std::vector<const Tensor*>& tensors) {
        const Tensor& first = *tensors.front();
        requireOneState(tensors);
        const auto piece = m_pieces.find(entry.tensors.front());
        // A parameter gets no gradient on the ranks that hold none of it, and so no state.
        if (m_form.kind == OptimizerForm::Kind::Pieces && (piece == m_pieces.end() || piece->second.empty()))
            return {};
        const std::optional<Sharding> sharding = m_job.savesPlainTensors     ? std::nullopt
                                                 : !entry.sharding           ? m_job.shardingOf(first)
                                                 : entry.sharding->isPlain() ? std::nullopt
                                                                             : entry.sharding;
        py::Items items = scalarsOf(first);
        for (const Content* moment : momentsOf(first))
            items.emplace_back(moment->role, m_form.kind == OptimizerForm::Kind::Flat ? addFlat(entry, tensors, *moment)
                                             : m_form.kind == OptimizerForm::Kind::Pieces
                                                 ? addPiece(first, *moment, piece->second)
                                                 : m_writer.add(first, moment->role, moment->dtype, sharding));
        return py::makeDict(std::move(items));
    }

    ShardWriter& m_writer;
    const TargetJob& m_job;
    TargetBuilder& m_builder;
    const Layout& m_source;
    const OptimizerForm& m_form;
    /// The rank has this share of each flat parameter.
    Index m_share;
    std::unordered_map<std::string, Range> m_pieces;
};

} // namespace

OptimizerForm optimizerFormOf(TargetBuilder& builder) {
    const Layout& source = builder.source;
    if (std::ranges::all_of(source.tensors, [](const Tensor& tensor) { return momentsOf(tensor).empty(); }) ||
        std::ranges::count(source.tensors, TensorKind::Nameless, &Tensor::kind) > 0)
        return {};
    OptimizerForm form;
    py::List groups;
    std::vector<std::string> sizes;
    bool hasRates = true;
    for (const ParameterGroup& group : source.state.groups) {
        py::List positions;
        for (const std::size_t member : group.members) {
            positions.emplace_back(form.entries.size());
            form.entries.push_back({positions.back(), {source.tensors[member].name}, std::nullopt, groups.size()});
        }
        const py::Value hyperparameters = hyperparametersOf(builder, group.hyperparameters, groups.size());
        hasRates = hasRates && !unknownHyperparameters(group.hyperparameters, hyperparameters);
        sizes.push_back(std::to_string(positions.size()));
        groups.push_back(hyperparameters.with("params", py::makeList(std::move(positions))));
    }
    form.groups = py::makeList(std::move(groups));
    constexpr std::string_view example = "Give --like with a checkpoint that the loading job saved";
    if (unprovenGroups(source, !source.state.groups.empty(), GroupEvidence::Order))
        builder.target.obstacles.push_back(
            {.code = "unproven_order",
             .message = "verl loads the optimizer's state by position, and the source does not prove that order",
             .advice = fmt::format("{}, or the parameters' names with --names.", example)});
    if (!hasRates)
        builder.target.obstacles.push_back(
            {.code = "unknown_hyperparameters",
             .message = "the source does not record the optimizer's hyperparameters, and verl takes the saved ones",
             .advice = fmt::format("{}, or lr, betas, eps and weight_decay with --set.", example)});
    builder.require(fmt::format("an optimizer with groups of {} parameters. verl has one group of all parameters, and "
                                "--like regroups them so",
                                join(sizes, " and ")));
    return form;
}

py::Value addOptimizer(ShardWriter& writer) {
    return OptimizerWriter(writer).run();
}

} // namespace shardscope::ranks
