// Optimizers save their state by position. This file finds the names, where the files prove them.

#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope {
namespace {

/// One entry of `state`: a parameter, or a wrapper's flat group of them.
struct Entry {
    py::Value state;
    py::Value master;
    /// A parameter that was never stepped has no known shape.
    std::optional<Shape> shape;
};
using Entries = std::vector<std::vector<Entry>>;

std::optional<Shape> shapeOf(const Entry& entry) {
    if (entry.master.isTensor())
        return entry.master.tensor().shape;
    std::optional<Shape> largest;
    for (const auto& [key, value] : entry.state.items())
        if (value.isTensor() && key.string() != "step" && !role::isCompressionState(key.string()) &&
            (!largest || std::pair(elementsOf(value.tensor().shape), value.tensor().shape.size()) >
                             std::pair(elementsOf(*largest), largest->size())))
            largest = value.tensor().shape;
    return largest;
}

Entries entriesOf(const UnshardedOptimizer& optimizer) {
    std::unordered_map<std::string, py::Value> states;
    for (const auto& [key, state] : optimizer.stateDict.at("state").items())
        states.emplace(toText(py::describe(key)), state);
    const py::List& groups = optimizer.stateDict.at("param_groups").elements();
    if (!optimizer.masters.isNone() && optimizer.masters.elements().size() != groups.size())
        refuse("it has masters for {} groups and optimizer state for {}", optimizer.masters.elements().size(),
               groups.size());
    Entries entries(groups.size());
    for (std::size_t group = 0; group < groups.size(); ++group) {
        const py::List& keys = groups[group].at("params").elements();
        const py::Value masters = optimizer.masters.isNone() ? py::Value() : optimizer.masters.elements()[group];
        if (!masters.isNone() && keys.size() != (masters.isTensor() ? 1 : masters.elements().size()))
            refuse("the masters of optimizer group {} do not match its {} parameters", group, keys.size());
        for (std::size_t i = 0; i < keys.size(); ++i) {
            const auto state = states.find(toText(py::describe(keys[i])));
            Entry entry{state == states.end() ? py::makeDict() : state->second,
                        masters.isSequence() ? masters.elements()[i] : masters};
            entry.shape = shapeOf(entry);
            entries[group].push_back(std::move(entry));
        }
    }
    return entries;
}

/// PyTorch records the names since 2.6 if it was given named parameters, and FSDP uses them as keys.
GroupNames recordedNames(const py::Value& stateDict, TensorTable& table) {
    GroupNames names;
    for (const py::Value& group : stateDict.at("param_groups").elements()) {
        names.emplace_back();
        for (const py::Value& name : group[group.find("param_names") ? "param_names" : "params"].elements()) {
            // The model's file may have an adapter's tensor under the name that PEFT saves.
            if (name.isString() && !table.find(name.string()))
                if (const Tensor* saved = table.find(savedAdapterName(name.string())))
                    table.addAlias(name.string(), *saved);
            if (!name.isString() || !table.find(name.string()))
                return {};
            names.back().push_back(name.string());
        }
    }
    return names;
}

/// The fused wrapper makes the weights of a group views of one storage, so their offsets give the order.
GroupNames namesByOffsets(const Entries& entries, const NamedValues& module) {
    std::map<const py::Storage*, std::map<Index, std::pair<std::string, Index>>> views;
    for (const auto& [name, value] : module)
        if (value.isTensor() && value.tensor().contiguous() && elementsOf(value.tensor().shape) > 0)
            views[value.tensor().storage.get()].try_emplace(value.tensor().offset, name,
                                                            elementsOf(value.tensor().shape));
    std::multimap<Index, std::vector<std::string>> tilings;
    for (const auto& [storage, byOffset] : views) {
        std::vector<std::string> names;
        Index end = 0;
        for (const auto& [offset, view] : byOffset) {
            end = offset == end ? end + view.second : -1;
            names.push_back(view.first);
        }
        if (end > 0 && bytesOf(storage->dtype, end) == storage->bytes)
            tilings.emplace(end, std::move(names));
    }
    GroupNames names;
    for (const std::vector<Entry>& group : entries) {
        const Index count = elementsOf(*group.front().shape);
        if (tilings.count(count) != 1)
            return {};
        names.push_back(tilings.extract(count).mapped());
    }
    return names;
}

/// Shapes prove the names only if no two parameters have the same one.
GroupNames namesByShapes(const Entries& entries, const NamedValues& module, TensorTable& table) {
    std::multimap<Shape, std::string> candidates;
    for (const auto& [name, value] : module)
        if (const Tensor* tensor = table.find(name);
            tensor && tensor->name == name && tensor->kind != TensorKind::Buffer && isFloating(tensor->weightType()))
            candidates.emplace(tensor->shape, name);
    GroupNames names;
    for (const std::vector<Entry>& group : entries) {
        names.emplace_back();
        for (const Entry& entry : group) {
            if (!entry.shape || candidates.count(*entry.shape) != 1)
                return {};
            names.back().push_back(candidates.extract(*entry.shape).mapped());
        }
    }
    return names;
}

class Attacher {
public:
    Attacher(LayoutBuilder& builder, FileId file) : m_builder(builder), m_file(file) {}

    /// The tensors lie end to end in the entry.
    void attach(const Entry& entry, const std::vector<Tensor*>& tensors, const py::Value& mask) {
        const Index count = entry.shape ? elementsOf(*entry.shape) : 0;
        py::Items scalars;
        NamedValues roles;
        if (entry.master.isTensor())
            roles.emplace_back(role::master, entry.master);
        if (mask.isTensor() && elementsOf(mask.tensor().shape) == count)
            roles.emplace_back(role::mask, mask);
        for (const auto& [key, value] : entry.state.items()) {
            const std::string& name = key.string();
            const bool isMoment =
                value.isTensor() && name != "step" && value.tensor().shape == entry.shape && name != "mu_product";
            if (isMoment || (value.isTensor() && role::isCompressionState(name)))
                roles.emplace_back(name, value);
            else if (!value.isTensor() || elementsOf(value.tensor().shape) == 1)
                scalars.emplace_back(key, value);
            else
                m_unread.insert(name);
        }
        const py::Value shared = py::makeDict(std::move(scalars));
        Index start = 0;
        for (Tensor* tensor : tensors) {
            const Index size = elementsOf(tensor->shape);
            tensor->scalars = shared;
            for (const auto& [role, value] : roles)
                place(*tensor, role, value.tensor(), {start, start + size});
            start += size;
        }
    }

    void reportUnread() const {
        if (!m_unread.empty())
            m_builder.report({.severity = Severity::Warning,
                              .code = std::string(finding::unreadState),
                              .message = fmt::format("optimizer state that is not shaped like its parameter: {}",
                                                     joinFirst({m_unread.begin(), m_unread.end()}))});
    }

private:
    void place(Tensor& tensor, const std::string& role, const py::TensorView& view, Range range) {
        if (range.end > elementsOf(view.shape))
            return; // only rank 0's chunk of the server error is saved
        if (view.shape != tensor.shape && !view.contiguous())
            refuse("the flat {} of {} is not contiguous", role, tensor.name);
        Address address = m_builder.addressOf(m_file, view);
        address.element += range.begin;
        addFull(tensor, role, view.dtype,
                view.shape == tensor.shape ? m_builder.placementOf(m_file, view)
                                           : Placement::single(range.size(), address));
    }

    LayoutBuilder& m_builder;
    FileId m_file;
    std::set<std::string> m_unread;
};

std::vector<Tensor*> tensorsNamed(TensorTable& table, const std::vector<std::string>& names,
                                  std::unordered_set<const Tensor*>& taken) {
    std::vector<Tensor*> tensors;
    for (const std::string& name : names) {
        tensors.push_back(table.find(name));
        if (!tensors.back() || !taken.insert(tensors.back()).second)
            refuse("the optimizer's parameter {} is {}", name, tensors.back() ? "named twice" : "not in the model");
    }
    return tensors;
}

void checkFit(std::size_t group, const std::vector<Entry>& entries, const std::vector<Tensor*>& tensors, bool flat) {
    Index total = 0;
    for (const Tensor* tensor : tensors)
        total = checkedAdd(total, elementsOf(tensor->shape));
    if (flat && total != elementsOf(*entries.front().shape))
        refuse("optimizer group {} has {} elements, and the parameters named for it {}", group,
               elementsOf(*entries.front().shape), total);
    if (!flat && tensors.size() != entries.size())
        refuse("optimizer group {} has {}, and {} are named for it", group, counted(std::ssize(entries), "parameter"),
               tensors.size());
    for (std::size_t i = 0; !flat && i < entries.size(); ++i)
        if (entries[i].shape && *entries[i].shape != tensors[i]->shape)
            refuse("parameter {} of optimizer group {} has the shape {}, and {} has {}", i, group,
                   formatShape(*entries[i].shape), tensors[i]->name, formatShape(tensors[i]->shape));
}

} // namespace

std::vector<NamedGroup> addOptimizerState(LayoutBuilder& builder, TensorTable& table,
                                          const UnshardedOptimizer& optimizer) {
    const Entries entries = entriesOf(optimizer);
    const bool flat =
        !optimizer.masters.isNone() && std::ranges::all_of(optimizer.masters.elements(), &py::Value::isTensor);
    // What the files record comes first: names that the user gives then only set the order.
    GroupNames names = flat ? GroupNames() : recordedNames(optimizer.stateDict, table);
    if (std::ranges::all_of(names, &std::vector<std::string>::empty))
        names = optimizer.names;
    if (names.empty() && flat)
        names = namesByOffsets(entries, optimizer.module);
    if (names.empty() && !flat)
        names = namesByShapes(entries, optimizer.module, table);
    if (!names.empty() && names.size() != entries.size())
        refuse("the optimizer has {}, and names are given for {}", counted(std::ssize(entries), "group"), names.size());

    Attacher attacher(builder, optimizer.file);
    std::vector<NamedGroup> groups;
    std::unordered_set<const Tensor*> taken;
    for (std::size_t index = 0; index < entries.size(); ++index) {
        const py::Value& saved = optimizer.stateDict.at("param_groups").elements()[index];
        NamedGroup& group =
            groups.emplace_back(NamedGroup{saved.without({"params", "param_names"}), stepOf(saved["step"])});
        std::vector<Tensor*> tensors;
        if (!names.empty()) {
            tensors = tensorsNamed(table, names[index], taken);
            checkFit(index, entries[index], tensors, flat);
        }
        for (std::size_t i = 0; i < entries[index].size(); ++i) {
            const Entry& entry = entries[index][i];
            if (names.empty()) {
                tensors.push_back(&table.obtain(fmt::format("optimizer.{}group.{}.{}", optimizer.label, index, i),
                                                entry.shape.value_or(Shape{0})));
                tensors.back()->kind = TensorKind::Nameless;
            }
            attacher.attach(entry, flat ? tensors : std::vector{tensors[i]},
                            entries[index].size() == 1 ? saved[role::mask] : py::Value());
            group.step = std::max(group.step, stepOf(entry.state["step"]));
        }
        for (const Tensor* tensor : tensors)
            group.members.push_back(tensor->name);
    }
    attacher.reportUnread();
    if (const py::Items& states = optimizer.stateDict.at("state").items();
        !states.empty() && states.front().first.isString())
        builder.layout.state.groupEvidence = evidenceOf(groups, table);
    if (names.empty() && !entries.empty() && !optimizer.module.empty())
        builder.report(
            {.severity = Severity::Note,
             .code = "nameless_state",
             .message = fmt::format("{} saves optimizer state by position, without names",
                                    builder.layout.files[optimizer.file].name),
             .advice =
                 "Give the model's config.json with --model, or the parameter names of each group with --names."});
    return groups;
}

} // namespace shardscope
