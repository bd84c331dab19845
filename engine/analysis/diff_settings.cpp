#include "engine/analysis/diff.h"
#include "engine/checkpoint/layout_index.h"
#include "engine/support/text.h"

#include <cmath>
#include <map>
#include <set>

namespace shardscope {
namespace {

/// As Python compares: 0 is 0.0. Unlike there, NaN is NaN.
bool sameValue(const Json& a, const Json& b) {
    if (a.isNumber() && b.isNumber() && !(a.isInteger() && b.isInteger()))
        return a.number() == b.number() || (std::isnan(a.number()) && std::isnan(b.number()));
    if (a.isArray() && b.isArray())
        return std::ranges::equal(a.array(), b.array(), sameValue);
    if (a.isObject() && b.isObject())
        return a.object().size() == b.object().size() && std::ranges::all_of(a.object(), [&](const auto& member) {
                   return sameValue(member.second, b[member.first]);
               });
    return a == b;
}

/// The names of the tensors that are in a group of A and a group of B.
using GroupPairs = std::map<std::pair<int, int>, std::vector<std::string>>;

GroupPairs pairGroups(const Layout& a, const Layout& b) {
    GroupPairs pairs;
    const TensorsByName inB(b);
    for (const Tensor& tensor : a.tensors)
        if (const Tensor* other = inB.find(tensor.name); other && tensor.group && other->group)
            pairs[{*tensor.group, *other->group}].push_back(tensor.name);
    if (pairs.empty() && a.state.groups.size() == b.state.groups.size())
        for (int group = 0; group < std::ssize(a.state.groups); ++group)
            pairs[{group, group}];
    return pairs;
}

Json hyperparametersOf(const ParameterGroup& group) {
    // These say how a group was laid out, not how it is trained.
    return py::describe(group.hyperparameters.without({"params", "param_names", "name", "moe", "step"}));
}

void compareGroups(const Layout& a, const Layout& b, DiffReply& reply) {
    std::set<std::string> oneSided;
    for (const auto& [groups, names] : pairGroups(a, b)) {
        const ParameterGroup& groupOfA = a.state.groups.at(groups.first);
        const ParameterGroup& groupOfB = b.state.groups.at(groups.second);
        const std::string scope = names.empty() ? fmt::format("group {}", groups.first) : joinFirst(names, 2);
        const Json inA = hyperparametersOf(groupOfA);
        const Json inB = hyperparametersOf(groupOfB);
        for (const auto& [key, value] : inA.object()) {
            if (!inB.find(key))
                oneSided.insert(key + " (A)");
            else if (!sameValue(value, inB[key]))
                reply.settings.push_back({key, scope, value, inB[key]});
        }
        for (const auto& [key, value] : inB.object())
            if (!inA.find(key))
                oneSided.insert(key + " (B)");
        if (groupOfA.step && groupOfB.step && groupOfA.step != groupOfB.step)
            reply.settings.push_back({"optimizer step", scope, *groupOfA.step, *groupOfB.step});
    }
    if (a.state.groups.empty() != b.state.groups.empty())
        reply.notes.push_back(fmt::format("only {} records hyperparameters", a.state.groups.empty() ? "B" : "A"));
    if (!oneSided.empty())
        reply.notes.push_back("hyperparameters that only one side records: " +
                              joinFirst({oneSided.begin(), oneSided.end()}, 12));
}

void noteOtherState(const TrainingState& a, const TrainingState& b, DiffReply& reply) {
    if (a.lossScale && b.lossScale && a.lossScale != b.lossScale)
        reply.notes.push_back(fmt::format("the loss scale is {} in A and {} in B", *a.lossScale, *b.lossScale));
    if (a.scheduler.isNone() != b.scheduler.isNone())
        reply.notes.push_back(fmt::format("only {} holds a scheduler's state", a.scheduler.isNone() ? "B" : "A"));
    else if (!sameValue(py::describe(a.scheduler), py::describe(b.scheduler)))
        reply.notes.emplace_back("the schedulers' states differ");
    const Json inA = py::describe(a.other);
    const Json inB = py::describe(b.other);
    std::vector<std::string> keys;
    for (const auto& [key, value] : inA.object())
        if (inB.find(key) && !sameValue(value, inB[key]))
            keys.push_back(key);
    if (!keys.empty())
        reply.notes.push_back("other state that differs: " + joinFirst(keys, 12));
}

} // namespace

void compareSettings(const Layout& a, const Layout& b, DiffReply& reply) {
    if (a.state.step.has_value() != b.state.step.has_value())
        reply.notes.push_back(fmt::format("only {} records a step", a.state.step ? "A" : "B"));
    else if (a.state.step != b.state.step)
        reply.settings.push_back({"step", "", *a.state.step, *b.state.step});
    compareGroups(a, b, reply);
    noteOtherState(a.state, b.state, reply);
}

} // namespace shardscope
