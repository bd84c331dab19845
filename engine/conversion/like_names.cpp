#include "engine/conversion/like_names.h"

#include "engine/edits/tensor_list.h"
#include "engine/models/model_form.h"
#include "engine/models/parameter_names.h"
#include "engine/support/text.h"

#include <unordered_map>
#include <unordered_set>

namespace shardscope {
namespace {

std::vector<std::string> allNamesOf(const Tensor& tensor) {
    std::vector<std::string> names{tensor.name};
    names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
    return tensor.kind == TensorKind::Nameless ? std::vector<std::string>() : names;
}

/// Lists what all names start with, such as "", "module." and "module.model.".
std::vector<std::string> commonPrefixesOf(const Layout& layout) {
    std::optional<std::string> common;
    for (const Tensor& tensor : layout.tensors) {
        for (const std::string& own : allNamesOf(tensor)) {
            const std::string name = withoutWrappers(own);
            common = common ? std::string(name.begin(), std::ranges::mismatch(name, *common).in1) : name;
        }
    }
    std::vector<std::string> prefixes{""};
    for (std::size_t dot = 0; common && prefixes.size() < 8 && (dot = common->find('.', dot)) != common->npos;)
        prefixes.push_back(common->substr(0, ++dot));
    return prefixes;
}

/// For each of the example's tensors, it lists the positions of the source's that go by one of its names.
struct Counterparts {
    std::vector<std::vector<std::size_t>> positions;
    Index found = -1;
};

Counterparts counterpartsOf(const Layout& example, const Layout& source) {
    Counterparts best;
    const std::vector<std::string> theirPrefixes = commonPrefixesOf(example);
    for (const std::string& ours : commonPrefixesOf(source)) {
        std::unordered_map<std::string, std::size_t> byName;
        for (std::size_t position = 0; position < source.tensors.size(); ++position)
            for (const std::string& name : allNamesOf(source.tensors[position]))
                byName.emplace(withoutWrappers(name).substr(ours.size()), position);
        for (const std::string& theirs : theirPrefixes) {
            Counterparts each{.found = 0};
            for (const Tensor& tensor : example.tensors) {
                std::vector<std::size_t>& positions = each.positions.emplace_back();
                for (const std::string& name : allNamesOf(tensor))
                    if (const auto own = byName.find(withoutWrappers(name).substr(theirs.size()));
                        own != byName.end() && std::ranges::count(positions, own->second) == 0)
                        positions.push_back(own->second);
                each.found += !positions.empty();
            }
            if (each.found > best.found)
                best = std::move(each);
        }
    }
    return best;
}

} // namespace

void takeNamesOf(const Layout& example, Layout& source) {
    Counterparts counterparts = counterpartsOf(example, source);
    Layout inMemory = inMemoryForm(source);
    if (Counterparts others = counterpartsOf(example, inMemory); others.found >= counterparts.found) {
        counterparts = std::move(others);
        source = std::move(inMemory);
    }
    std::vector<std::string> missing;
    std::vector<std::size_t> order;
    std::unordered_set<std::size_t> placed;
    for (std::size_t index = 0; index < example.tensors.size(); ++index) {
        const Tensor& theirs = example.tensors[index];
        const std::vector<std::size_t>& positions = counterparts.positions[index];
        if (positions.empty() && (theirs.kind == TensorKind::Trainable || theirs.kind == TensorKind::Unknown))
            missing.push_back(theirs.name);
        if (positions.empty())
            continue;
        Tensor& ours = source.tensors[positions.front()];
        if (!placed.insert(positions.front()).second) {
            // A format that stores a tied weight under each name does not show the tie.
            if (theirs.kind == TensorKind::Trainable)
                refuse("the source ties {} to {}, and the checkpoint of --like trains it by itself", theirs.name,
                       ours.name);
            ours.aliases.push_back(theirs.name);
            continue;
        }
        if (ours.shape != theirs.shape)
            refuse("{} has the shape {} in the source, and {} in the checkpoint of --like", theirs.name,
                   formatShape(ours.shape), formatShape(theirs.shape));
        for (const std::size_t copy : positions)
            if (placed.insert(copy).second)
                addTiedCopy(ours, source.tensors[copy]);
        order.push_back(positions.front());
        ours.name = theirs.name;
        ours.aliases = theirs.aliases;
        if (!ours.group && (theirs.kind == TensorKind::Frozen || theirs.kind == TensorKind::Buffer))
            ours.kind = theirs.kind;
        ours.split = ours.split ? ours.split : theirs.split;
    }
    if (!missing.empty())
        refuse("the checkpoint of --like is of another model: the source has no {}", joinFirst(missing, 3));
    for (std::size_t position = 0; position < source.tensors.size(); ++position) {
        const Tensor& tensor = source.tensors[position];
        if (placed.contains(position))
            continue;
        if (tensor.kind == TensorKind::Trainable)
            refuse("the checkpoint of --like is of another model: it has no {}", tensor.name);
        order.push_back(position);
    }
    keepTensors(source, order);
}

} // namespace shardscope
