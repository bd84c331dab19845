// These edits move elements within and between tensors. Masters and moments move with their weights.

#include "engine/conversion/edits/editor.h"
#include "engine/edits/rearrange.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/state_dict.h"
#include "engine/layout/layout_index.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <numeric>

namespace shardscope::editing {
namespace {

/// A name in which each `*` stands for any text, and `#` for the number of a part.
class NameTemplate {
public:
    struct Match {
        std::vector<std::string> stars;
        Index number = 0;
    };

    explicit NameTemplate(const std::string& text) : m_text(text), m_regex(regexOf(text), RE2::Quiet) {
        if (!m_regex.ok() || std::ranges::count(text, '*') > 8 || std::ranges::count(text, '#') > 1)
            refuse("'{}' can have up to eight * and one #", text);
    }

    std::optional<Match> match(const std::string& name) const {
        std::vector<re2::StringPiece> groups(m_regex.NumberOfCapturingGroups() + 1);
        if (!m_regex.Match(name, 0, name.size(), RE2::ANCHOR_BOTH, groups.data(), static_cast<int>(groups.size())))
            return std::nullopt;
        Match found;
        auto group = groups.begin();
        for (const char c : m_text)
            if (c == '*')
                found.stars.emplace_back(*++group);
            else if (c == '#')
                found.number = parseIndex(std::string(*++group)).value_or(0);
        return found;
    }

    std::string fill(const Match& found) const {
        if (std::ranges::count(m_text, '*') != std::ssize(found.stars))
            refuse("'{}' needs as many * as the first of \"tensors\" has", m_text);
        std::string name;
        auto star = found.stars.begin();
        for (const char c : m_text)
            name += c == '*' ? *star++ : c == '#' ? std::to_string(found.number) : std::string{c};
        return name;
    }

    /// Refuses a template that matches nothing.
    std::vector<std::pair<const Tensor*, Match>> matchesIn(const Layout& layout) const {
        std::vector<std::pair<const Tensor*, Match>> matches;
        for (const Tensor& tensor : layout.tensors)
            if (std::optional<Match> found = match(tensor.name))
                matches.emplace_back(&tensor, std::move(*found));
        if (matches.empty())
            refuse("no tensor matches '{}'", m_text);
        return matches;
    }

private:
    static std::string regexOf(const std::string& text) {
        std::string regex;
        for (const char c : text)
            regex += c == '*'   ? "(.*)"
                     : c == '#' ? R"((\d{1,9}))"
                     : c < 0    ? std::string{c}
                                : RE2::QuoteMeta(std::string{c});
        return regex;
    }

    std::string m_text;
    RE2 m_regex;
};

const std::string& theOnly(const std::vector<std::string>& names, std::string_view key, bool needsNumber = false) {
    if (names.size() != 1 || (names.front().find('#') != std::string::npos) != needsNumber)
        refuse("\"{}\" takes one name {} a # for the number of the part", key, needsNumber ? "with" : "without");
    return names.front();
}

/// A negative axis counts from the end, as in PyTorch.
std::size_t axisOf(Index axis, std::size_t axes, const Tensor& tensor) {
    if (axis >= static_cast<Index>(axes) || axis < -static_cast<Index>(axes))
        refuse("{} of shape {} has no axis {}", tensor.name, formatShape(tensor.shape), axis);
    return axis < 0 ? axis + axes : axis;
}

using Rearrangement = std::function<Operand(const std::vector<Operand>&)>;

/// Makes one tensor of the parts, role by role.
Tensor rearranged(const std::vector<const Tensor*>& parts, std::string name, const Rearrangement& rearrange) {
    const Tensor& first = *parts.front();
    const auto rolesOf = [](const Tensor& tensor) {
        std::map<std::string, DType> roles;
        for (const Content& content : tensor.contents)
            if (!role::isCompressionState(content.role))
                roles.emplace(content.role, content.dtype);
        return roles;
    };
    for (const Tensor* part : parts) {
        requireKnownSplit(*part);
        if (rolesOf(*part) != rolesOf(first) || part->kind != first.kind || part->group != first.group ||
            stepOf(part->scalars["step"]) != stepOf(first.scalars["step"]))
            refuse("{} and {} differ in their type or in how they are trained", first.name, part->name);
    }
    Tensor result = first;
    result.name = std::move(name);
    result.split = nullptr;
    result.contents.clear();
    for (const Content& content : first.contents) {
        if (role::isCompressionState(content.role))
            continue;
        std::vector<Operand> operands;
        for (const Tensor* part : parts)
            operands.push_back(operandOf(*part, content.role));
        const Operand values = rearrange(operands);
        result.shape = values.shape();
        result.contents.push_back(values.content());
    }
    return result;
}

void changeEach(Editor& editor, const Edit& edit, const std::function<Operand(const Tensor&, const Operand&)>& change) {
    editor.giveUpNamelessState();
    const std::vector<Tensor*> tensors = editor.select(edit.tensors);
    editor.requirePlainValues(tensors);
    for (Tensor* tensor : tensors) {
        editor.release(*tensor);
        *tensor = rearranged({tensor}, tensor->name, [&](const auto& one) { return change(*tensor, one.front()); });
        editor.pending().tensors.insert(tensor->name);
    }
    editor.pending().changesStructure = true;
    editor.tell(fmt::format("{} {}", nameOf(edit.edit), counted(std::ssize(tensors), "tensor")), tensors);
}

/// Collects which tensors take the places of which, and then exchanges them all at once.
class Exchange {
public:
    explicit Exchange(Editor& editor) : m_editor(editor), m_tensors(editor.layout.tensors) {
        editor.giveUpNamelessState();
    }

    /// The new tensors go where the first of the old ones was.
    void add(const std::vector<const Tensor*>& old, std::vector<Tensor> fresh) {
        for (const Tensor* tensor : old) {
            if (!tensor->aliases.empty())
                refuse("{} is tied to {}", tensor->name, tensor->aliases.front());
            if (!m_successors.try_emplace(tensor - m_tensors.data()).second)
                refuse("{} is matched twice", tensor->name);
        }
        for (Tensor& tensor : fresh) {
            m_successors[std::ranges::min(old) - m_tensors.data()].push_back(m_tensors.size() + m_fresh.size());
            m_fresh.push_back(std::move(tensor));
        }
    }

    void finish(const Edit& edit) {
        std::vector<Tensor*> old;
        for (const auto& [position, successors] : m_successors)
            m_editor.release(*old.emplace_back(&m_tensors[position]));
        m_editor.requirePlainValues(old);
        std::vector<std::size_t> all(m_tensors.size());
        std::iota(all.begin(), all.end(), 0);
        std::vector<std::string> names;
        for (Tensor& tensor : m_fresh) {
            m_editor.pending().tensors.insert(names.emplace_back(tensor.name));
            m_modules.insert(moduleOf(tensor));
            if (tensor.group)
                m_editor.openOrder();
            m_tensors.push_back(std::move(tensor));
        }
        for (ParameterGroup& group : m_editor.layout.state.groups)
            group.members = substituted(group.members);
        keepTensors(m_editor.layout, substituted(all));
        m_editor.pending().changesStructure = true;
        m_editor.tell(fmt::format("{} {} into {}: {}", nameOf(edit.edit), counted(std::ssize(old), "tensor"),
                                  names.size(), joinFirst(names, 3)));
    }

private:
    static std::string moduleOf(const Tensor& tensor) { return tensor.name.substr(0, tensor.name.rfind('.')); }

    /// PyTorch lists a module's parameters together, so a new bias goes beside its weight.
    std::vector<std::size_t> substituted(const std::vector<std::size_t>& positions) const {
        std::multimap<std::size_t, std::size_t> placed;
        std::map<std::string, std::size_t> placeOfModule;
        for (const std::size_t old : positions) {
            for (const std::size_t position : m_successors.contains(old) ? m_successors.at(old) : std::vector{old}) {
                const std::string module = moduleOf(m_tensors[position]);
                placed.emplace(m_modules.contains(module) ? placeOfModule.emplace(module, placed.size()).first->second
                                                          : placed.size(),
                               position);
            }
        }
        std::vector<std::size_t> result;
        for (const auto& [place, position] : placed)
            result.push_back(position);
        return result;
    }

    Editor& m_editor;
    std::vector<Tensor>& m_tensors;
    std::map<std::size_t, std::vector<std::size_t>> m_successors;
    std::vector<Tensor> m_fresh;
    std::set<std::string> m_modules;
};

Operand joinedAlong(const std::vector<Operand>& parts, std::size_t axis) {
    for (const Operand& part : parts) {
        Shape shape = part.shape();
        if (shape.size() == parts.front().shape().size())
            shape[axis] = parts.front().shape()[axis];
        if (shape != parts.front().shape())
            refuse("{} of shape {} does not fit beside {} of shape {}", part.name(), formatShape(part.shape()),
                   parts.front().name(), formatShape(parts.front().shape()));
    }
    return concatenated(parts, axis);
}

} // namespace

void slice(Editor& editor, const Edit& edit) {
    changeEach(editor, edit, [&](const Tensor& tensor, const Operand& values) {
        const std::size_t axis = axisOf(edit.axis.value_or(0), tensor.shape.size(), tensor);
        const Index size = tensor.shape[axis];
        const auto fromStart = [&](Index at) { return at < 0 ? at + size : at; };
        const Range range{fromStart(edit.begin.value_or(0)), fromStart(edit.end.value_or(size))};
        if (range.begin < 0 || range.end > size || range.empty())
            refuse("{} of shape {} has no elements {} to {} along axis {}", tensor.name, formatShape(tensor.shape),
                   range.begin, range.end, axis);
        return cropped(values, axis, range);
    });
}

void transpose(Editor& editor, const Edit& edit) {
    changeEach(editor, edit, [&](const Tensor& tensor, const Operand& values) {
        std::vector<std::size_t> all(tensor.shape.size());
        std::iota(all.begin(), all.end(), 0);
        std::vector<std::size_t> axes;
        for (const Index axis : edit.axes)
            axes.push_back(axisOf(axis, all.size(), tensor));
        if (axes.empty()) {
            axes = all;
            std::swap(axes[axisOf(-2, all.size(), tensor)], axes.back());
        }
        if (!std::ranges::is_permutation(axes, all))
            refuse("\"axes\" must list each of the {} axes of {} once", all.size(), tensor.name);
        return permuted(values, std::move(axes));
    });
}

void reshape(Editor& editor, const Edit& edit) {
    changeEach(editor, edit, [&](const Tensor& tensor, const Operand& values) {
        Shape shape = edit.shape;
        if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
            *open = 1;
            *open = elementsOf(tensor.shape) / std::max<Index>(elementsOf(shape), 1);
        }
        if (shape.size() > 32 || elementsOf(shape) != elementsOf(tensor.shape))
            refuse("{} of shape {} cannot take the shape {}", tensor.name, formatShape(tensor.shape),
                   formatShape(edit.shape));
        return reshaped(values, std::move(shape));
    });
}

void concatenate(Editor& editor, const Edit& edit) {
    Exchange exchange(editor);
    const NameTemplate into(theOnly(edit.into, "into"));
    std::map<std::string, std::vector<const Tensor*>> partsOf;
    for (const std::string& text : edit.tensors)
        for (const auto& [tensor, found] : NameTemplate(theOnly({text}, "tensors")).matchesIn(editor.layout))
            partsOf[into.fill(found)].push_back(tensor);
    for (const auto& [name, parts] : partsOf) {
        if (parts.size() != edit.tensors.size())
            refuse("{} would get {} of its {} parts", name, parts.size(), edit.tensors.size());
        const std::size_t axis = axisOf(edit.axis.value_or(0), parts.front()->shape.size(), *parts.front());
        exchange.add(parts, {rearranged(parts, name, [&](const auto& all) { return joinedAlong(all, axis); })});
    }
    exchange.finish(edit);
}

void stack(Editor& editor, const Edit& edit) {
    Exchange exchange(editor);
    const NameTemplate into(theOnly(edit.into, "into"));
    std::map<std::string, std::multimap<Index, const Tensor*>> partsOf;
    for (const auto& [tensor, found] : NameTemplate(theOnly(edit.tensors, "tensors", true)).matchesIn(editor.layout))
        partsOf[into.fill(found)].emplace(found.number, tensor);
    for (const auto& [name, numbered] : partsOf) {
        std::vector<const Tensor*> parts;
        for (const auto& [number, part] : numbered) {
            if (number != std::ssize(parts))
                refuse("the parts of {} must be numbered from 0 without a gap, and part {} is {}", name, parts.size(),
                       part->name);
            parts.push_back(part);
        }
        const std::size_t axis = axisOf(edit.axis.value_or(0), parts.front()->shape.size() + 1, *parts.front());
        exchange.add(parts, {rearranged(parts, name, [&](std::vector<Operand> all) {
                         for (Operand& part : all) {
                             Shape shape = part.shape();
                             shape.insert(shape.begin() + std::min(axis, shape.size()), 1);
                             part = reshaped(part, std::move(shape));
                         }
                         return joinedAlong(all, axis);
                     })});
    }
    exchange.finish(edit);
}

void splitTensors(Editor& editor, const Edit& edit) {
    Exchange exchange(editor);
    const std::vector<Index> shares = edit.sizes.empty() ? std::vector<Index>(edit.into.size(), 1) : edit.sizes;
    if (shares.size() != edit.into.size() || std::ranges::min(shares) < 1)
        refuse("\"sizes\" takes one positive number for each name in \"into\"");
    const Index total = std::accumulate(shares.begin(), shares.end(), Index{0}, checkedAdd);
    for (const auto& [tensor, found] : NameTemplate(theOnly(edit.tensors, "tensors")).matchesIn(editor.layout)) {
        const std::size_t axis = axisOf(edit.axis.value_or(0), tensor->shape.size(), *tensor);
        if (tensor->shape[axis] % total != 0)
            refuse("the {} of {} along axis {} cannot be divided as {}", tensor->shape[axis], tensor->name, axis,
                   formatShape(shares));
        std::vector<Tensor> parts;
        for (Range range; parts.size() < shares.size(); range.begin = range.end) {
            range.end += tensor->shape[axis] / total * shares[parts.size()];
            parts.push_back(rearranged({tensor}, NameTemplate(edit.into[parts.size()]).fill(found),
                                       [&](const auto& one) { return cropped(one.front(), axis, range); }));
        }
        exchange.add({tensor}, std::move(parts));
    }
    exchange.finish(edit);
}

void unstack(Editor& editor, const Edit& edit) {
    constexpr Index mostParts = 1 << 16;
    Exchange exchange(editor);
    const NameTemplate into(theOnly(edit.into, "into", true));
    for (const auto& [tensor, found] : NameTemplate(theOnly(edit.tensors, "tensors")).matchesIn(editor.layout)) {
        const std::size_t axis = axisOf(edit.axis.value_or(0), tensor->shape.size(), *tensor);
        if (tensor->shape[axis] > mostParts)
            refuse("{} would give more than the limit of {} parts", tensor->name, formatCount(mostParts));
        Shape shape = tensor->shape;
        shape.erase(shape.begin() + static_cast<Index>(axis));
        std::vector<Tensor> parts;
        for (Index number = 0; number < tensor->shape[axis]; ++number)
            parts.push_back(rearranged({tensor}, into.fill({found.stars, number}), [&](const auto& one) {
                return reshaped(cropped(one.front(), axis, {number, number + 1}), shape);
            }));
        exchange.add({tensor}, std::move(parts));
    }
    exchange.finish(edit);
}

} // namespace shardscope::editing
