// These edits change which tensors there are, and what they are called. Optimizer state is part of its tensor.

#include "engine/conversion/edits/editor.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::editing {
namespace {

void setNames(Tensor& tensor, const std::vector<std::string>& names) {
    tensor.name = names.front();
    tensor.aliases.assign(names.begin() + 1, names.end());
}

} // namespace

void rename(Editor& editor, const Edit& edit) {
    const RE2 pattern(edit.pattern, RE2::Quiet);
    if (!pattern.ok())
        refuse("'{}' is no regular expression: {}", edit.pattern, pattern.error());
    // Python and sed write a group as \1, and people also know \g<1> and $1.
    static const RE2 otherSpelling(R"(\\g<(\d)>|\$(\d))");
    std::string replacement = edit.replacement;
    RE2::GlobalReplace(&replacement, otherSpelling, R"(\\\1\2)");
    if (std::string error; !pattern.CheckRewriteString(replacement, &error))
        refuse("'{}' cannot replace '{}': {}", edit.replacement, edit.pattern, error);
    bool hasMatched = false;
    std::vector<std::string> changes;
    const auto renamed = [&](const std::string& old) {
        std::string name = old;
        hasMatched |= RE2::GlobalReplace(&name, pattern, replacement) > 0;
        if (name != old) {
            changes.push_back(fmt::format("{} to {}", old, name));
            editor.pending().tensors.insert(name);
        }
        return name;
    };
    for (Tensor& tensor : editor.layout.tensors) {
        if (tensor.kind == TensorKind::Nameless)
            continue;
        std::vector<std::string> names = namesOf(tensor);
        std::ranges::transform(names, names.begin(), renamed);
        setNames(tensor, names);
    }
    for (auto& [name, value] : editor.layout.state.moduleExtras)
        name = name.isString() ? py::Value(renamed(name.string())) : name;
    if (!hasMatched)
        refuse("no tensor's name matches '{}'", edit.pattern);
    editor.pending().changesModel = editor.pending().changesStructure = true;
    editor.tell(fmt::format("rename {}: {}", counted(std::ssize(changes), "tensor"), joinFirst(changes, 2)));
}

void drop(Editor& editor, const Edit& edit) {
    editor.select(edit.tensors);
    editor.giveUpNamelessState();
    Globs globs(edit.tensors);
    std::vector<std::string> dropped;
    const auto isDropped = [&](const std::string& name) {
        return globs.match(name) && (dropped.push_back(name), true);
    };
    // A tied weight stays under the names that do not match.
    for (Tensor& tensor : editor.layout.tensors) {
        std::vector<std::string> names = namesOf(tensor);
        std::erase_if(names, isDropped);
        if (!names.empty())
            setNames(tensor, names);
    }
    editor.remove([&](const Tensor& tensor) { return globs.match(tensor.name); });
    std::erase_if(editor.layout.state.moduleExtras,
                  [&](const auto& extra) { return extra.first.isString() && globs.match(extra.first.string()); });
    if (editor.layout.tensors.empty())
        refuse("it would leave no tensor");
    editor.pending().changesModel = true;
    editor.tell(fmt::format("drop {}: {}", counted(std::ssize(dropped), "tensor"), joinFirst(dropped, 3)));
}

void order(Editor& editor, const Edit& edit) {
    editor.select(edit.tensors);
    TrainingState& state = editor.layout.state;
    if (state.groups.empty() || state.groupEvidence == GroupEvidence::None)
        refuse("the checkpoint does not record which parameters each optimizer group holds; give them with --names");
    std::unordered_map<std::string, std::size_t> exact;
    std::vector<std::pair<Globs, std::size_t>> wild;
    for (std::size_t place = 0; place < edit.tensors.size(); ++place)
        if (const std::string& glob = edit.tensors[place]; globOfName(glob) == glob)
            exact.emplace(glob, place);
        else
            wild.emplace_back(Globs({glob}), place);
    std::vector<std::size_t> places;
    for (const Tensor& tensor : editor.layout.tensors) {
        std::size_t& first =
            places.emplace_back(exact.contains(tensor.name) ? exact.at(tensor.name) : edit.tensors.size());
        for (auto& [glob, place] : wild)
            first = place < first && glob.match(tensor) ? place : first;
    }
    for (ParameterGroup& group : state.groups)
        std::ranges::stable_sort(group.members, {}, [&](std::size_t member) { return places[member]; });
    state.groupEvidence = GroupEvidence::Order;
    editor.tell("set the order of the optimizer's parameters");
}

} // namespace shardscope::editing
