// A pipeline keeps each layer's weights in a file of its own, and does not say which files are its tied layers.

#include "engine/formats/deepspeed/reader/reading.h"

namespace shardscope::deepspeed {
namespace {

struct LayerFile {
    FileId file = 0;
    /// If the file cannot be read, these are a sibling's entries.
    NamedValues entries;
};

class LayerReader {
public:
    explicit LayerReader(Reading& reading)
        : m_reading(reading), m_builder(reading.builder), m_details(*reading.details) {}

    void readOwnLayers() {
        findStages();
        if (!m_details.pipeline || m_reading.head["module"].truth())
            return;
        std::set<int> layers;
        for (const std::vector<int>& at :
             m_details.layerFilesHaveModelAxis ? m_reading.inventory.layers : m_reading.inventory.layersWithoutAxis)
            layers.insert(at[0]);
        if (m_reading.universal && layers.empty())
            return;
        m_hasFiles = true;
        for (const auto& [layer, stage] : m_details.stageOfLayer)
            layers.insert(layer);
        m_builder.checkPlausible(std::ssize(layers) * m_reading.topology().tp);
        for (const int layer : layers) {
            std::vector<LayerFile> files = load(layer);
            if (!m_details.stageOfLayer.contains(layer) && !tiesFitting(files.front().entries).empty())
                m_deferred.emplace(layer, std::move(files));
            else
                add(layer, files, std::to_string(layer) + ".", stageNear(layer));
        }
    }

    void readTiedLayers() {
        // A frozen layer can have the very keys and shapes of a tied one, so the values decide where they can.
        for (const bool needsProof : {true, false})
            std::erase_if(m_deferred,
                          [&](const auto& entry) { return addIfTied(entry.first, entry.second, needsProof); });
        for (const auto& [layer, files] : m_deferred)
            add(layer, files, std::to_string(layer) + ".", stageNear(layer));
        for (auto& [tie, tied] : m_details.tiedLayers) {
            if (!m_hasFiles || !tied.files.empty())
                continue;
            // The tie's file is unreadable. It is a damaged one, or else stood before the first layer.
            const auto damaged =
                std::ranges::find_if(m_unreadable, [&](int layer) { return !m_named.contains(layer); });
            int layer = damaged == m_unreadable.end() ? 0 : *damaged;
            while (damaged == m_unreadable.end() && m_details.stageOfLayer.contains(layer))
                ++layer;
            add(layer, load(layer), tiedName(tie, ""), *tied.stages.begin());
        }
    }

private:
    void findStages() {
        for (const ModelRank& rank : m_reading.ranks) {
            const auto note = [&](const std::string& name, const Shape* shape) {
                const std::optional<LayerName> parsed = m_details.pipeline ? layerNameOf(name) : std::nullopt;
                if (parsed && parsed->number) {
                    m_details.stageOfLayer.emplace(*parsed->number, rank.pp);
                    m_named.insert(*parsed->number);
                } else if (parsed) {
                    m_details.tiedLayers[parsed->tie].stages.insert(rank.pp);
                    if (shape && rank.tp == 0)
                        m_tiedShapes[parsed->tie].emplace(parsed->key, *shape);
                }
            };
            m_reading.blaming(
                rank.file,
                [&] {
                    for (const NamedShapes& group : parameterShapesOf(rank))
                        for (const auto& [name, shape] : group)
                            note(name, &shape);
                    for (const auto& [name, value] : rank.module)
                        note(name, nullptr);
                    if (rank.root["buffer_names"].isSequence())
                        for (const py::Value& name : rank.root["buffer_names"].elements())
                            if (const std::optional<LayerName> parsed = layerNameOf(name.string());
                                parsed && parsed->number)
                                note(name.string(), nullptr);
                },
                true);
        }
    }

    int stageNear(int layer) const {
        const auto after = m_details.stageOfLayer.upper_bound(layer);
        return after == m_details.stageOfLayer.begin() ? 0 : std::prev(after)->second;
    }

    ModelRank& rankOf(int stage, int tp) const { return m_reading.ranks[stage * m_reading.topology().tp + tp]; }

    std::vector<LayerFile> load(int layer) {
        std::vector<LayerFile> files(m_reading.topology().tp);
        for (int tp = 0; tp < std::ssize(files); ++tp) {
            LayerFile& each = files[tp];
            each.file = m_builder.expect(
                layerFileName(layer, m_details.layerFilesHaveModelAxis ? std::optional(tp) : std::nullopt));
            const py::Value root = m_builder.loadTorch(each.file);
            m_reading.blaming(each.file, [&] { each.entries = flattenStateDict(root); });
        }
        const auto intact =
            std::ranges::find_if(files, [&](const LayerFile& each) { return m_builder.isIntact(each.file); });
        if (intact == files.end())
            m_unreadable.insert(layer);
        for (LayerFile& each : files)
            if (intact != files.end() && !m_builder.isIntact(each.file))
                each.entries = intact->entries;
        return files;
    }

    void add(int layer, const std::vector<LayerFile>& files, const std::string& prefix, int stage) {
        m_details.stageOfLayer[layer] = stage;
        for (int tp = 0; tp < std::ssize(files); ++tp) {
            ModelRank& rank = rankOf(stage, tp);
            const FileId file = files[tp].file;
            m_builder.layout.files[file].rank = m_reading.globalRank(rank);
            NamedValues entries = files[tp].entries;
            for (auto& [name, value] : entries)
                name.insert(0, prefix);
            m_reading.blaming(file, [&] { addWeights(m_builder, rank.table, file, entries); }, true);
            rank.module.insert(rank.module.end(), entries.begin(), entries.end());
            if (m_unreadable.contains(layer))
                nameUnreadable(rank, file, prefix);
        }
    }

    void nameUnreadable(const ModelRank& rank, FileId file, const std::string& prefix) {
        const auto finding =
            std::ranges::find(m_builder.layout.findings, m_builder.layout.files[file].name, &Finding::file);
        finding->tensors.clear();
        for (const NamedShapes& group : parameterShapesOf(rank))
            for (const auto& [name, shape] : group)
                if (name.starts_with(prefix))
                    finding->tensors.push_back(name);
    }

    std::vector<std::string> tiesFitting(const NamedValues& entries) const {
        std::vector<std::string> ties;
        for (const auto& [tie, shapes] : m_tiedShapes) {
            const auto fits = [&, &shapes = shapes](const auto& entry) {
                const auto shape = shapes.find(entry.first);
                return shape != shapes.end() && entry.second.isTensor() && entry.second.tensor().shape == shape->second;
            };
            if (std::ranges::count_if(entries, fits) == std::ssize(shapes))
                ties.push_back(tie);
        }
        return ties;
    }

    /// Counts the file's parameters that are the stage's, if there is a master to compare with. One is enough to prove
    /// the tie, as only the tied weight is kept equal. The others tell the stages apart.
    std::optional<int> valuesInCommon(const std::string& tie, int stage, const LayerFile& layer) const {
        std::optional<int> matches;
        for (const auto& [key, value] : layer.entries) {
            const Tensor* tensor = rankOf(stage, 0).table.find(tiedName(tie, key));
            if (!tensor || !tensor->find(role::master) || !m_tiedShapes.at(tie).contains(key))
                continue;
            const Content weight{"",
                                 value.tensor().dtype,
                                 {{{fullSlice(tensor->shape), m_builder.placementOf(layer.file, value.tensor())}}}};
            if (const std::optional<bool> rounds = m_builder.roundsTo(*tensor, *tensor->find(role::master), weight))
                matches = matches.value_or(0) + (*rounds ? 1 : 0);
        }
        return matches;
    }

    bool addIfTied(int layer, const std::vector<LayerFile>& files, bool needsProof) {
        for (const std::string& tie : tiesFitting(files.front().entries)) {
            TiedLayer& tied = m_details.tiedLayers.at(tie);
            const auto later = tied.stages.lower_bound(stageNear(layer));
            int stage = later == tied.stages.end() ? *tied.stages.rbegin() : *later;
            std::optional<int> matches = valuesInCommon(tie, stage, files.front());
            // Between two stages' layers, it may be the last of the one or the first of the other.
            const auto next = m_details.stageOfLayer.upper_bound(layer);
            const int last = next == m_details.stageOfLayer.end() ? *tied.stages.rbegin() : next->second;
            for (auto other = tied.stages.upper_bound(stage); other != tied.stages.end() && *other <= last; ++other)
                if (const std::optional<int> more = valuesInCommon(tie, *other, files.front()); more > matches)
                    std::tie(stage, matches) = std::pair(*other, more);
            if (matches > 0 || (!needsProof && (!matches || tied.files.empty()))) {
                tied.files.insert(layer);
                add(layer, files, tiedName(tie, ""), stage);
                return true;
            }
        }
        return false;
    }

    Reading& m_reading;
    LayoutBuilder& m_builder;
    Details& m_details;
    bool m_hasFiles = false;
    /// The model files mention these layers.
    std::set<int> m_named;
    std::set<int> m_unreadable;
    std::map<std::string, std::map<std::string, Shape>> m_tiedShapes;
    std::map<int, std::vector<LayerFile>> m_deferred;
};

} // namespace

std::function<void()> readLayers(Reading& reading) {
    auto reader = std::make_shared<LayerReader>(reading);
    reader->readOwnLayers();
    return [reader] { reader->readTiedLayers(); };
}

} // namespace shardscope::deepspeed
