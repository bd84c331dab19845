// The optimizer's state is saved by position. This file finds the parameters that it belongs to, where the files prove
// them.

#include "engine/formats/common/parameter_order.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/ranks/flat_units.h"
#include "engine/formats/ranks/saved_optimizer.h"
#include "engine/support/text.h"

#include <algorithm>
#include <unordered_set>

namespace shardscope::ranks {
namespace {

/// This gives each of the optimizer's parameters its tensors. One without state may have none.
using Assignment = std::vector<FlatUnit>;

bool hasState(const SavedParameter& parameter) {
    return !parameter.scalars.isNone();
}

std::vector<FlatUnit> eachAlone(const std::vector<std::string>& names) {
    std::vector<FlatUnit> units;
    for (const std::string& name : names)
        units.push_back({name});
    return units;
}

class Placer {
public:
    Placer(LayoutBuilder& builder, Details& details, const SavedOptimizer& saved,
           const std::vector<std::string>& parameters)
        : m_builder(builder), m_details(details), m_form(details.optimizer), m_saved(saved.parameters),
          m_groups(saved.groups), m_parameters(parameters),
          m_shares(details.widest.mesh.shape.empty() ? 1 : details.widest.mesh.shape.back()) {}

    /// Returns why the state cannot be placed, or nothing.
    std::string run() {
        const auto isOfShards = [](const SavedParameter& parameter) {
            return std::ranges::any_of(parameter.moments, [](const SavedMoment& m) { return m.sharded.has_value(); });
        };
        const bool isFlat = m_details.fsdpVersion == 1 && std::ranges::none_of(m_saved, isOfShards);
        if (isFlat && placeFlat())
            return {};
        // Alone, or with a full state dict, FSDP1 has state in the shapes of the parameters.
        for (const Assignment& names : candidates()) {
            if (fitsShapes(names)) {
                place(OptimizerForm::Kind::Shaped, names);
                return {};
            }
        }
        if (isFlat)
            return whyNotFlat();
        if (!std::ranges::all_of(m_saved, [&](const SavedParameter& saved) { return shapeOfState(saved).has_value(); }))
            return "it is not shaped like the parameters, as that of an 8-bit or factored optimizer is not";
        if (!m_builder.options.names.empty())
            refuse("the parameters that --names lists do not have the number and the shapes of the optimizer's");
        placeNameless();
        return {};
    }

private:
    Tensor& tensorNamed(const std::string& name) const { return *m_builder.tensors.find(name); }

    FlatParameter flatParameterOf(const FlatUnit& unit, Index alignment) const {
        std::vector<Index> sizes;
        for (const std::string& name : unit)
            sizes.push_back(elementsOf(tensorNamed(name).shape));
        return {sizes, alignment, m_shares};
    }

    /// The optimizer lists either just these, or these and frozen ones that the model's files leave out.
    std::optional<Assignment> assign(const std::vector<FlatUnit>& units) const {
        if (units.size() == m_saved.size())
            return units;
        if (std::ssize(units) != std::ranges::count_if(m_saved, hasState))
            return std::nullopt;
        Assignment assignment;
        auto next = units.begin();
        for (const SavedParameter& parameter : m_saved)
            assignment.push_back(hasState(parameter) ? *next++ : FlatUnit());
        return assignment;
    }

    /// One group that is made of `parameters()` has the order of the state dict. Several groups can have any order.
    bool hasOneGroup() const { return m_saved.empty() || m_saved.front().group == m_saved.back().group; }

    /// Lists the ways to name each parameter, the best evidence first.
    std::vector<Assignment> candidates() const {
        std::vector<std::vector<std::string>> lists(1);
        for (const SavedParameter& parameter : m_saved)
            lists.front().push_back(parameter.name);
        if (!m_builder.options.names.empty()) {
            lists.emplace_back();
            for (const std::vector<std::string>& group : parseGroupNames(m_builder.options.names))
                lists.back().insert(lists.back().end(), group.begin(), group.end());
        } else if (hasOneGroup()) {
            lists.insert(lists.end(), 2, m_parameters);
            std::erase_if(lists.back(), [](const std::string& name) { return name.find("lora_") == name.npos; });
        }
        std::vector<Assignment> assignments;
        for (std::vector<std::string>& names : lists) {
            std::unordered_set<const Tensor*> taken{nullptr};
            if (!std::ranges::all_of(names,
                                     [&](const auto& n) { return taken.insert(m_builder.tensors.find(n)).second; }))
                continue;
            for (std::string& name : names)
                name = tensorNamed(name).name;
            if (std::optional<Assignment> assignment = assign(eachAlone(names)))
                assignments.push_back(std::move(*assignment));
        }
        return assignments;
    }

    /// Gives the one shape of all of the parameter's moments. A plain moment must be a copy that every rank has.
    std::optional<Shape> shapeOfState(const SavedParameter& parameter) const {
        std::set<Shape> shapes;
        for (const SavedMoment& moment : parameter.moments) {
            if (moment.sharded)
                shapes.insert(moment.sharded->shape);
            else if (std::ssize(moment.locals) != m_builder.layout.topology.ranks())
                return std::nullopt;
            for (const LocalState& local : moment.locals)
                shapes.insert(local.shape);
        }
        return shapes.size() > 1 ? std::nullopt : std::optional(shapes.empty() ? Shape{0} : *shapes.begin());
    }

    bool fitsShapes(const Assignment& assignment) const {
        for (std::size_t index = 0; index < m_saved.size(); ++index)
            if (!m_saved[index].moments.empty() &&
                shapeOfState(m_saved[index]) != tensorNamed(assignment[index].front()).shape)
                return false;
        return true;
    }

    /// Tells whether every rank has as many elements of each moment as `sizeOn` gives for its share.
    bool fitsSizes(const SavedParameter& parameter, const std::function<Index(Index share)>& sizeOn) const {
        Index holders = 0;
        for (int rank = 0; rank < m_builder.layout.topology.ranks(); ++rank)
            holders += sizeOn(rank % m_shares) > 0 ? 1 : 0;
        return std::ranges::all_of(parameter.moments, [&](const SavedMoment& moment) {
            const auto holds = [](const LocalState& local) { return elementsOf(local.shape) > 0; };
            const auto fits = [&](const LocalState& local) {
                return local.shape == Shape{sizeOn(local.rank % m_shares)};
            };
            return std::ranges::count_if(moment.locals, holds) == holders && std::ranges::all_of(moment.locals, fits);
        });
    }

    bool fitsFlat(const Assignment& assignment) const {
        for (std::size_t index = 0; index < m_saved.size(); ++index) {
            const Index share = flatParameterOf(assignment[index], 1).share();
            if (!fitsSizes(m_saved[index], [&](Index) { return share; }))
                return false;
        }
        return true;
    }

    using Places = std::unordered_map<std::string, std::pair<std::shared_ptr<const FlatParameter>, std::size_t>>;

    /// Gives each tensor its flat parameter, and its index in that.
    Places placesOf(Index alignment) const {
        Places places;
        for (const FlatUnit& unit : m_details.units) {
            const auto flat = std::make_shared<const FlatParameter>(flatParameterOf(unit, alignment));
            for (std::size_t index = 0; index < unit.size(); ++index)
                places[unit[index]] = {flat, index};
        }
        return places;
    }

    bool fitsPieces(const Assignment& assignment, const Places& places) const {
        for (std::size_t index = 0; index < m_saved.size(); ++index) {
            if (!hasState(m_saved[index]))
                continue;
            const auto place = places.find(assignment[index].front());
            if (place == places.end() || !fitsSizes(m_saved[index], [&](Index share) {
                    return place->second.first->heldBy(share, place->second.second).size();
                }))
                return false;
        }
        return true;
    }

    bool placeFlat() {
        if (const std::optional<Assignment> units = hasOneGroup() ? assign(m_details.units) : std::nullopt;
            units && fitsFlat(*units)) {
            m_places = placesOf(1);
            place(OptimizerForm::Kind::Flat, *units);
            return true;
        }
        for (const Assignment& names : candidates()) {
            // FSDP1 aligns to 16 bytes of the type that it computes in, and no file records that type.
            for (const Index alignment : {4, 8})
                if (fitsPieces(names, placesOf(alignment)))
                    m_form.alignments.push_back(alignment);
            if (!m_form.alignments.empty()) {
                m_places = placesOf(m_form.alignments.front());
                place(OptimizerForm::Kind::Pieces, names);
                return true;
            }
        }
        return false;
    }

    std::string whyNotFlat() const {
        if (m_details.units.empty())
            return "it is of FSDP1's flat parameters, and the model's state dict has lost the `_metadata` that says "
                   "which modules were wrapped";
        if (!hasOneGroup())
            return "FSDP1 saved it in several groups, without names; --names can give those of use_orig_params";
        return fmt::format("it is of {}, whose sizes fit neither the {} that FSDP1 wrapped nor their {}",
                           counted(std::ssize(m_saved), "parameter"), counted(std::ssize(m_details.units), "module"),
                           counted(std::ssize(m_parameters), "tensor"));
    }

    void attach(const SavedMoment& moment, Tensor& tensor) const {
        if (moment.sharded)
            return moment.sharded->attach(m_builder, tensor, moment.role);
        Holdings holdings(tensor.shape, moment.dtype);
        for (const LocalState& local : moment.locals) {
            Range range{0, elementsOf(tensor.shape)};
            Address address = local.address;
            if (m_form.kind != OptimizerForm::Kind::Shaped) {
                const auto& [flat, index] = m_places.at(tensor.name);
                range = flat->heldBy(local.rank % m_shares, index);
                if (m_form.kind == OptimizerForm::Kind::Flat) {
                    m_builder.markPadded(address);
                    address.element += flat->offsetIn(local.rank % m_shares, index);
                }
            }
            holdings.add(range, address);
        }
        holdings.attach(m_builder, tensor, moment.role);
    }

    void place(OptimizerForm::Kind kind, const Assignment& assignment) {
        m_form.kind = kind;
        m_form.groups = m_groups;
        std::vector<NamedGroup> groups;
        for (const py::Value& group : m_groups.elements())
            groups.push_back({group.without({"params", "param_names"}), stepOf(group["step"])});
        // The optimizer also lists frozen parameters, and only those never get state.
        const bool hasStepped = std::ranges::any_of(m_saved, hasState);
        for (std::size_t index = 0; index < m_saved.size(); ++index) {
            const SavedParameter& saved = m_saved[index];
            NamedGroup& group = groups[saved.group];
            if (!assignment[index].empty())
                m_form.entries.push_back({saved.key, assignment[index], std::nullopt, saved.group});
            if (assignment[index].empty() || (hasStepped && !hasState(saved)))
                continue;
            if (!saved.moments.empty())
                m_form.entries.back().sharding =
                    saved.moments.front().sharded ? saved.moments.front().sharded->sharding : Sharding();
            if (tensorNamed(assignment[index].front()).kind == TensorKind::Nameless)
                m_form.entries.back().member = group.members.size();
            group.step = std::max(group.step, stepOf(saved.scalars["step"]));
            for (const std::string& name : assignment[index]) {
                group.members.push_back(name);
                tensorNamed(name).scalars = saved.scalars;
                for (const SavedMoment& moment : saved.moments)
                    attach(moment, tensorNamed(name));
            }
        }
        // Without FSDP1, the same optimizer would have the parameters in the model's order.
        if (kind == OptimizerForm::Kind::Flat)
            for (NamedGroup& group : groups)
                std::ranges::sort(group.members, {}, [&](const auto& name) { return m_builder.tensors.indexOf(name); });
        addGroups(m_builder, groups);
        if (!m_saved.empty() && m_saved.front().key.isString())
            m_builder.layout.state.groupEvidence = evidenceOf(groups, m_builder.tensors);
    }

    void placeNameless() {
        Assignment names;
        std::vector<Index> counts(m_groups.elements().size());
        for (const SavedParameter& saved : m_saved) {
            names.push_back({fmt::format("optimizer.group.{}.{}", saved.group, counts[saved.group]++)});
            if (m_builder.tensors.find(names.back().front()))
                refuse("the model has a tensor named {}", names.back().front());
            m_builder.tensors.obtain(names.back().front(), *shapeOfState(saved)).kind = TensorKind::Nameless;
        }
        place(OptimizerForm::Kind::Shaped, names);
        m_builder.report({.severity = Severity::Note,
                          .code = "nameless_state",
                          .message = "the optimizer saves its state by position, and not in the order of the model",
                          .advice = "Give the parameter names of each group with --names."});
    }

    LayoutBuilder& m_builder;
    const Details& m_details;
    OptimizerForm& m_form;
    const std::vector<SavedParameter>& m_saved;
    const py::Value& m_groups;
    const std::vector<std::string>& m_parameters;
    /// This many ranks share one copy of a flat parameter.
    Index m_shares;
    Places m_places;
};

} // namespace

void placeOptimizer(LayoutBuilder& builder, Details& details, const SavedOptimizer& saved,
                    const std::vector<std::string>& parameters) {
    const std::string reason =
        saved.whyUnusable.empty() ? Placer(builder, details, saved, parameters).run() : saved.whyUnusable;
    if (reason.empty())
        return;
    builder.report({.severity = Severity::Warning,
                    .code = std::string(finding::unreadState),
                    .message = "the optimizer's state, which cannot be placed: " + reason});
    // The groups still show that the job can resume from its own files.
    for (const py::Value& group : saved.groups.isSequence() ? saved.groups.elements() : py::List())
        builder.layout.state.groups.push_back({group.without({"params", "param_names"})});
    builder.layout.state.groupEvidence = GroupEvidence::None;
}

} // namespace shardscope::ranks
