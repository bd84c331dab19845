// Finds the model, the optimizer and the user's own state among DCP's flat keys.

#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/consolidated/ungathered.h"
#include "engine/formats/dcp/entries.h"
#include "engine/formats/dcp/rank_values.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::dcp {
namespace {

/// Puts the value at its path, and makes the dicts and lists on the way. `room` is what all lists may still grow by.
void insert(const py::Value& container, std::span<const py::Value> path, const py::Value& value, Index& room) {
    py::Node& node = *container.node();
    const py::Value child = path.size() == 1 ? value : path[1].isString() ? py::makeDict() : py::makeList({});
    const py::Value* slot = nullptr;
    if (node.kind == py::Kind::List) {
        if (path.front().integer() < 0 || path.front().integer() >= std::ssize(node.elements) + room)
            refuse("a list has an entry at position {}, past the limit for all lists together", path.front().integer());
        room -= std::max<Index>(path.front().integer() + 1 - std::ssize(node.elements), 0);
        node.elements.resize(std::max<std::size_t>(node.elements.size(), path.front().integer() + 1));
        py::Value& element = node.elements[path.front().integer()];
        slot = &(element = element.isNone() ? child : element);
    } else {
        slot = container.find(path.front().string());
        slot = slot ? slot : &node.items.emplace_back(path.front(), child).second;
    }
    // A container that came out of a pickle has been measured, and one of ours has not.
    if (path.size() > 1 && (slot->kind() != child.kind() || slot->node()->depth != 0))
        refuse("two of its keys lead to the same place");
    if (path.size() > 1)
        insert(*slot, path.subspan(1), value, room);
}

class Reader {
public:
    Reader(LayoutBuilder& builder, const std::vector<Entry>& entries)
        : m_builder(builder), m_entries(entries), m_state(builder.layout.state) {}

    void run(bool isInTwoFolders) {
        m_details->isInTwoFolders = isInTwoFolders;
        findOptimizers();
        findModel();
        findModelTwin();
        std::unordered_set<std::string> sharded;
        for (const Entry& entry : m_entries)
            if (entry.chunks.size() > 1 && !optimizerPart(entry))
                sharded.insert(keyOf({entry.path.front()}));
        for (const Entry& entry : m_entries) {
            if (optimizerPart(entry) || isInTwin(entry))
                continue;
            if (const std::optional<std::string> name = nameInModel(entry)) {
                entry.dtype
                    ? addWeight(*name, entry)
                    : addWeights(m_builder, m_builder.tensors, entry.chunks.front().file, {{*name, entry.value()}});
            } else if (entry.dtype && (entry.chunks.size() != 1 || entry.chunks.front().box.size != entry.shape ||
                                       sharded.contains(keyOf({entry.path.front()})))) {
                m_details->outside.emplace(entry.key, entry.path);
                addWeight(entry.key, entry);
            } else {
                insert(m_state.other, entry.path, entry.value(), m_listRoom);
                m_rankValues.keepIfOwn(entry);
            }
        }
        for (const Entry& entry : m_entries)
            if (const auto part = optimizerPart(entry))
                addOptimizerEntry(entry, part->first, part->second);
        const std::vector<NamedGroup> saved = groups();
        addGroups(m_builder, saved);
        m_state.groupEvidence = evidenceOf(saved, m_builder.tensors);
        readTrainingState();
        m_rankValues.report();
        m_builder.layout.flavour = flavourOf(m_builder, m_entries, *m_details);
        m_builder.layout.details = m_details;
    }

private:
    /// An optimizer's dict is the one that holds `param_groups`.
    void findOptimizers() {
        constexpr std::string_view marker = "param_groups.";
        for (const Entry& entry : m_entries) {
            const std::size_t at = entry.key.find(marker);
            if (at == std::string::npos || (at > 0 && entry.key[at - 1] != '.') ||
                m_optimizers.contains(entry.key.substr(0, at)))
                continue;
            Path path = entry.path;
            while (!path.empty() && keyOf(path).size() >= at)
                path.pop_back();
            m_optimizers[entry.key.substr(0, at)] = {path, entry.path.size() == path.size() + 1};
        }
        if (!m_optimizers.empty())
            m_details->optimizers.clear();
        for (const auto& [root, place] : m_optimizers)
            m_details->optimizers.push_back(place);
    }

    /// Returns the optimizer's root, and the key within it.
    std::optional<std::pair<std::string, std::string>> optimizerPart(const Entry& entry) const {
        for (const auto& [root, place] : m_optimizers)
            if (entry.key.starts_with(root + "state.") || entry.key.starts_with(root + "param_groups."))
                return std::pair(root, entry.key.substr(root.size()));
        return std::nullopt;
    }

    void findModel() {
        std::unordered_set<std::string> trained;
        for (const Entry& entry : m_entries)
            if (const auto part = optimizerPart(entry); part && part->second.starts_with("state."))
                trained.insert(part->second.substr(6, part->second.rfind('.') - 6));
        // The best root is the one that holds the optimizer's names, then one named as a model, then the top.
        int best = -1;
        for (const Entry& entry : m_entries) {
            if (!entry.dtype || optimizerPart(entry))
                continue;
            const Path root(entry.path.begin(), entry.path.end() - 1);
            const std::string last = root.empty() ? "" : keyOf({root.back()});
            const bool isNamed = last == "model" || last == "module" || last == "state_dict" ||
                                 last == "model_state_dict" || last == "model_state" || last == "net";
            if (const int score = (trained.contains(keyOf({entry.path.back()})) ? 4 : 0) + (isNamed        ? 2
                                                                                            : root.empty() ? 1
                                                                                                           : 0);
                score > best)
                std::tie(best, m_details->model) = std::pair(score, root);
        }
        m_isAllModel = best == 0;
        if (m_isAllModel)
            m_details->model.clear();
    }

    static std::vector<Index> placesOfChunks(const Entry& entry) {
        std::vector<Index> places = entry.shape;
        for (const Chunk& chunk : entry.chunks)
            places.insert(places.end(), {chunk.file, chunk.bytes.begin});
        return places;
    }

    /// Our output for Lightning lists the model's chunks under the key of each of its two FSDP strategies.
    void findModelTwin() {
        const std::string own = keyOf(m_details->model);
        if (own != "model" && own != "state_dict")
            return;
        const std::string twin = own == "model" ? "state_dict" : "model";
        std::map<std::string, std::map<std::string, std::vector<Index>>> places;
        for (const Entry& entry : m_entries)
            if (const std::string root = keyOf({entry.path.front()}); entry.dtype && (root == own || root == twin))
                places[root].emplace(keyOf({entry.path.begin() + 1, entry.path.end()}), placesOfChunks(entry));
        if (places[twin] == places[own])
            m_details->modelTwin = Path{twin};
    }

    bool isInTwin(const Entry& entry) const {
        return m_details->modelTwin && keyOf({entry.path.front()}) == keyOf(*m_details->modelTwin);
    }

    std::optional<std::string> nameInModel(const Entry& entry) {
        const Path& root = m_details->model;
        if (m_isAllModel && entry.dtype)
            m_details->outside.emplace(entry.key, entry.path);
        if (root.empty())
            return entry.dtype && (m_isAllModel || entry.path.size() == 1) ? std::optional(entry.key) : std::nullopt;
        const std::string prefix = keyOf(root) + ".";
        return entry.path.size() > root.size() && entry.key.starts_with(prefix)
                   ? std::optional(entry.key.substr(prefix.size()))
                   : std::nullopt;
    }

    void addContent(Tensor& tensor, std::string_view role, const Entry& entry) {
        if (tensor.find(role))
            refuse("two of its keys give the {} of {}", role, tensor.name);
        Content& content = tensor.content(role, *entry.dtype);
        content.replicas = replicasOf(m_builder, entry);
        // Each rank's batch norm follows its own data.
        if (content.replicas.size() > 1 &&
            (tensor.name.ends_with("running_mean") || tensor.name.ends_with("running_var")))
            content.combine = Combine::First;
    }

    void addWeight(const std::string& name, const Entry& entry) {
        const auto [same, isNew] = m_byPlaces.try_emplace(placesOfChunks(entry), name);
        if (!isNew && !entry.chunks.empty())
            return m_builder.tensors.addAlias(name, *m_builder.tensors.find(same->second));
        addContent(m_builder.tensors.obtain(name, entry.shape), role::weight, entry);
    }

    void addOptimizerEntry(const Entry& entry, const std::string& root, const std::string& key) {
        const std::size_t first = key.find('.') + 1;
        const std::size_t last = key.rfind('.');
        if (last < first)
            return;
        const std::string owner = key.substr(first, last - first);
        const std::string field = key.substr(last + 1);
        if (key.starts_with("param_groups.")) {
            const auto [group, isNew] = m_groups.try_emplace({root, owner}, py::makeDict());
            group->second.node()->items.emplace_back(field, field.starts_with("param") ? entry.value()
                                                                                       : m_rankValues.agreed(entry));
            return;
        }
        Tensor* tensor = m_builder.tensors.find(stateName(root, owner));
        const bool isScalar =
            !entry.dtype || field == "step" || (entry.shape.empty() && !(tensor && tensor->shape.empty()));
        if (isScalar) {
            m_scalars[stateName(root, owner)].emplace_back(field, m_rankValues.agreed(entry));
            return;
        }
        if (!tensor) {
            tensor = &m_builder.tensors.obtain(stateName(root, owner), entry.shape);
            tensor->kind = parseIndex(owner) ? TensorKind::Nameless : TensorKind::Trainable;
        }
        m_statePositions.try_emplace(owner, m_statePositions.size());
        if (tensor->shape == entry.shape)
            addContent(*tensor, field, entry);
        else if (m_unread.insert(field).second)
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadState),
                 .message = fmt::format("optimizer state that is not shaped like its parameter: {}", field)});
    }

    /// State that was saved by position keeps its entire key.
    std::string stateName(const std::string& root, const std::string& owner) {
        return parseIndex(owner) && !m_builder.tensors.find(owner) ? fmt::format("{}state.{}", root, owner) : owner;
    }

    std::vector<NamedGroup> groups() {
        std::vector<std::pair<std::string, std::string>> keys;
        for (const auto& [key, saved] : m_groups)
            keys.push_back(key);
        // A flat dict has no list of parameters, but its moments are in the optimizer's order.
        const auto positionOf = [&](const std::string& name) {
            return m_statePositions.contains(name) ? m_statePositions.at(name)
                   : m_builder.tensors.find(name)  ? m_statePositions.size() + m_builder.tensors.indexOf(name)
                                                   : 0;
        };
        const auto optimizerOf = [&](const std::string& root) {
            return std::distance(m_optimizers.begin(), m_optimizers.find(root));
        };
        std::ranges::stable_sort(keys, {}, [&](const auto& key) {
            return std::pair(optimizerOf(key.first), m_optimizers.at(key.first).isFlat
                                                         ? static_cast<Index>(positionOf(key.second))
                                                         : parseIndex(key.second).value_or(0));
        });
        std::map<std::string, std::size_t> bySettings;
        std::vector<NamedGroup> groups;
        for (const auto& [root, owner] : keys) {
            const py::Value& saved = m_groups.at({root, owner});
            const bool isFlat = m_optimizers.at(root).isFlat;
            // DCP deals such small values out among the ranks, so each parameter has them in another order.
            if (isFlat)
                std::ranges::sort(saved.node()->items, {}, [](const auto& item) { return item.first.string(); });
            const py::Value hyperparameters = saved.without({"params", "param_names"});
            std::string settings = isFlat ? root : root + owner;
            for (const auto& [key, value] : hyperparameters.items())
                settings += fmt::format("\n{}={}", key.string(), settingOf(value));
            const auto [index, isNew] = bySettings.try_emplace(std::move(settings), groups.size());
            if (isNew) {
                groups.push_back({hyperparameters, stepOf(saved["step"])});
                m_details->numbersOfGroup.emplace_back();
                m_details->optimizerOfGroup.push_back(optimizerOf(root));
            }
            NamedGroup* group = &groups[index->second];
            for (const py::Value& name : saved["params"].isSequence() ? saved["params"].elements() : py::List{owner}) {
                group->members.push_back(stateName(root, keyOf({name})));
                if (group->members.back() != keyOf({name})) {
                    m_details->numbersOfGroup[index->second].push_back(name);
                    // A parameter that was never stepped keeps its place in the group.
                    if (!m_builder.tensors.find(group->members.back()))
                        m_builder.tensors.obtain(group->members.back(), {0}).kind = TensorKind::Nameless;
                }
                if (saved.find("param_names"))
                    m_details->recordedNames.emplace(group->members.back(), saved["param_names"]);
                Tensor* tensor = m_builder.tensors.find(group->members.back());
                if (const auto scalars = m_scalars.find(group->members.back()); tensor && scalars != m_scalars.end()) {
                    tensor->scalars = py::makeDict(scalars->second);
                    group->step = std::max(group->step, stepOf(tensor->scalars["step"]));
                }
            }
        }
        return groups;
    }

    /// A file of this name that is not such a dict is somebody else's, and stays a companion.
    void readSideFile() {
        const auto path = m_builder.listing.files.find(sideFile);
        if (path == m_builder.listing.files.end())
            return;
        try {
            const py::Value root = readTorchFile(ByteSource(*path->second.open())).root;
            if (root.kind() != py::Kind::Dict || std::ranges::any_of(root.items(), [&](const auto& item) {
                    return !item.first.isString() || m_state.other.find(item.first.string());
                }))
                return;
        } catch (const Error&) { // NOLINT(bugprone-empty-catch): loading it below reports the damage
        }
        const FileId file = m_builder.expect(path->first);
        m_builder.layout.files[file].onlyForResuming = true;
        const py::Value root = m_builder.loadTorch(file);
        std::set<std::string>& keys = m_details->sideKeys.emplace();
        for (const auto& item : root.isNone() ? py::Items() : root.items()) {
            keys.insert(item.first.string());
            m_state.other.node()->items.push_back(item);
        }
    }

    void readTrainingState() {
        for (const std::string key : {"lr_scheduler", "scheduler"}) {
            if (m_state.scheduler.isNone() && m_state.other[key].isMapping()) {
                m_state.scheduler = m_state.other[key];
                m_state.other = m_state.other.without({key});
                m_details->schedulerKey = key;
            }
        }
        readSideFile();
        m_state.step = trainingStepOf(m_state.other);
        for (const auto& [key, value] : m_state.other.items())
            m_state.step = m_state.step ? m_state.step : trainingStepOf(value);
        if (const py::Value own = m_state.other[ownMetadataKey]; own.isString()) {
            m_state.other = m_state.other.without({ownMetadataKey});
            applyOwnMetadata(m_builder, parseOwnMetadata(own.string()));
        }
    }

    LayoutBuilder& m_builder;
    const std::vector<Entry>& m_entries;
    TrainingState& m_state;
    std::shared_ptr<Details> m_details = std::make_shared<Details>();
    /// Each root includes its final dot.
    std::map<std::string, OptimizerPlace, decltype(&naturalLess)> m_optimizers{naturalLess};
    bool m_isAllModel = false;
    Index m_listRoom = 1'000'000;
    std::map<std::vector<Index>, std::string> m_byPlaces;
    std::map<std::pair<std::string, std::string>, py::Value> m_groups;
    std::unordered_map<std::string, py::Items> m_scalars;
    std::unordered_map<std::string, std::size_t> m_statePositions;
    std::set<std::string> m_unread;
    RankValues m_rankValues{m_builder, *m_details};
};

bool isPartOfCheckpoint(std::string_view name) {
    return name.ends_with(metadataFile) || name.ends_with(".distcp");
}

} // namespace

bool recognises(const Listing& listing) {
    const bool isChosen = listing.chosen.empty() || isPartOfCheckpoint(listing.chosen) ||
                          listing.chosen == "common.pt" || listing.chosen == "metadata.json" ||
                          listing.chosen == sideFile;
    return isChosen && (listing.has(metadataFile) || std::ranges::any_of(listing.files, [](const auto& file) {
                            return file.first.ends_with(".distcp");
                        }));
}

void read(LayoutBuilder& builder) {
    const auto holds = [&](std::string_view folder) {
        const auto first = builder.listing.files.lower_bound(folder);
        return first != builder.listing.files.end() && first->first.starts_with(folder);
    };
    const int number =
        builder.listing.folders.contains(builder.listing.chosen) ? modelNumberIn(builder.listing.chosen) : 0;
    const std::string modelFolder = nameForModel(fsdpModelFolder, number);
    const std::string optimizerFolder = nameForModel(fsdpOptimizerFolder, number);
    const bool isInTwoFolders = number > 0 || holds(modelFolder) || holds(optimizerFolder);
    std::vector<Entry> entries = readEntries(builder, isInTwoFolders ? modelFolder : "");
    if (holds(optimizerFolder)) {
        std::ranges::move(readEntries(builder, optimizerFolder), std::back_inserter(entries));
        for (File& file : builder.layout.files)
            file.onlyForResuming = file.name.starts_with(optimizerFolder);
    }
    Reader(builder, entries).run(isInTwoFolders);
    consolidated::reportUngathered(builder);
}

} // namespace shardscope::dcp
