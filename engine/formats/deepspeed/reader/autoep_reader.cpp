// This reads which blocks AutoEP has replaced, and the files in which stages 0 to 2 keep the experts' weights.

#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

const py::Value& autoEpLayersIn(const py::Value& root) {
    return root[root[autoEpLayersKey].isNone() ? "autoep_layers" : autoEpLayersKey];
}

void findRenamedModules(AutoEp& autoEp, const py::Value& module) {
    constexpr std::string_view gate = ".gate.weight";
    for (const auto& [name, value] : module.isMapping() ? module.items() : py::Items()) {
        const std::optional<AutoEp::Member> member = autoEp.memberOf(name.string());
        const std::string key = member ? member->key : "";
        autoEp.gatesSharedExpert |= key.starts_with("shared_experts_gate.");
        if (key.ends_with(gate) && key.find('.') == key.size() - gate.size() && !key.starts_with("router.") &&
            !key.starts_with("shared_experts"))
            autoEp.routerAlias = key.substr(0, key.find('.'));
    }
}

void reportCustomNames(Reading& reading) {
    const py::Value& config = reading.head["ds_config"]["expert_parallel"];
    const std::pair<std::string_view, std::string_view> usual[] = {{"router_pattern", "gate"},
                                                                   {"expert_pattern", "experts"},
                                                                   {"expert_w1", "gate_up_proj"},
                                                                   {"expert_w2", "down_proj"}};
    for (const auto& [key, name] : usual)
        if (config[key].isString() && config[key].string() != name)
            return reading.builder.report(
                {.severity = Severity::Warning,
                 .code = "custom_expert_names",
                 .message = fmt::format("the run sets expert_parallel.{}, so its model names routers or experts in a "
                                        "way of its own; here they have the usual names of transformers",
                                        key),
                 .advice = "AutoEP resumes a reshaped checkpoint all the same. Rename them for any other loader."});
}

/// Under ZeRO-3 every rank says which experts it holds.
void checkExpertRanks(Reading& reading) {
    const ModelRank& rank = reading.ranks.front();
    for (int dp = 0; dp < std::ssize(rank.files); ++dp)
        reading.blaming(rank.files[dp], [&] {
            const py::Value& layers = autoEpLayersIn(rank.roots[dp]);
            const std::optional<Index> saved = layers.truth() ? stepOf(layers.elements().front()["ep_rank"]) : 0;
            if (const int expected = reading.topology().expertRankOf(dp); saved && *saved != expected)
                refuse("it is from expert-parallel rank {}, and data-parallel rank {} is rank {} there", *saved, dp,
                       expected);
        });
}

class ExpertFiles {
public:
    ExpertFiles(Reading& reading, int shares)
        : m_reading(reading), m_builder(reading.builder), m_table(reading.ranks.front().table), m_shares(shares) {
        for (const NamedShapes& group : parameterShapesOf(reading.ranks.front()))
            m_shapes.insert(group.begin(), group.end());
    }

    void read(int layer, const AutoEp::Block& block) {
        m_builder.checkPlausible(std::ssize(m_builder.layout.files) + block.experts);
        const int each = block.experts / m_shares;
        const int tp = m_reading.topology().tp;
        std::vector<FileId> files;
        for (int expert = 0; expert < block.experts; ++expert) {
            const int share = expert / each;
            files.push_back(m_builder.expect(expertFileName(layer, expert, share % tp), firstRankWith(share)));
            // With AutoTP, the other tensor ranks that hold an expert save copies of it.
            for (int other = 0; other < tp; ++other)
                if (other != share % tp && m_reading.inventory.experts.contains({layer, expert, other}))
                    m_builder.loadTorch(m_builder.expect(expertFileName(layer, expert, other), other));
        }
        std::vector<py::Value> roots(files.size());
        m_builder.loadTorch(files, [&](std::size_t index, const py::Value& root) { roots[index] = root; });
        for (const ExpertMatrix& matrix : expertMatrices)
            attach(block.prefix + std::string(matrix.key), files, roots);
    }

private:
    int firstRankWith(int share) const {
        const Topology& topology = m_reading.topology();
        return topology.dataBeforeExperts ? share * (topology.dp / m_shares) : share;
    }

    void attach(const std::string& name, const std::vector<FileId>& files, const std::vector<py::Value>& roots) {
        std::vector<const py::TensorView*> views(files.size());
        const py::TensorView* first = nullptr;
        for (std::size_t expert = 0; expert < files.size(); ++expert)
            m_reading.blaming(files[expert], [&] {
                const py::TensorView& view = roots[expert].at(fmt::format("{}.{}", name, expert)).tensor();
                const auto listed = m_shapes.find(name);
                const bool fitsListed =
                    listed == m_shapes.end() || (listed->second.size() == 3 &&
                                                 view.shape == Shape(listed->second.begin() + 1, listed->second.end()));
                if (view.shape.size() != 2 || !view.contiguous() || !fitsListed ||
                    (first && (view.shape != first->shape || view.dtype != first->dtype)))
                    refuse("its {} is {} {}, unlike the other experts'", name, nameOf(view.dtype),
                           formatShape(view.shape));
                views[expert] = &view;
                first = first ? first : &view;
            });
        const Index each = std::ssize(files) / m_shares;
        for (Index expert = 0; first && expert < std::ssize(files); ++expert) {
            Tensor& share = m_table.obtain(shareName(name, static_cast<int>(expert / each)),
                                           {each, first->shape[0], first->shape[1]});
            Content& weights = share.content(role::weight, first->dtype);
            weights.replicas.resize(1);
            weights.replicas.front().push_back(
                {boxSlice({{expert % each, 0, 0}, {1, first->shape[0], first->shape[1]}}),
                 m_builder.placementOf(files[expert], views[expert] ? *views[expert] : *first)});
        }
    }

    Reading& m_reading;
    LayoutBuilder& m_builder;
    TensorTable& m_table;
    int m_shares;
    std::unordered_map<std::string, Shape> m_shapes;
};

} // namespace

void findAutoEp(Reading& reading) {
    const py::Value& layers = autoEpLayersIn(reading.head);
    if (!layers.truth())
        return;
    Topology& topology = reading.topology();
    const py::Value& counts = reading.head["num_experts"];
    if (reading.details->pipeline || (counts.isSequence() && counts.elements().size() != layers.elements().size()))
        refuse("this checkpoint has AutoEP experts in a pipeline or beside DeepSpeed's MoE layers, which is not read");
    AutoEp& autoEp = reading.details->autoEp.emplace();
    const Index ep = layers.elements().front().at("ep_size").integer();
    if (ep < 1 || topology.ranks() % ep != 0)
        refuse("its expert-parallel size {} does not divide its {}", ep, counted(topology.ranks(), "rank"));
    topology.ep = static_cast<int>(ep);
    for (const py::Value& layer : layers.elements()) {
        const std::string& path = layer.at("module_path").string();
        const Index experts = layer.at("num_experts").integer();
        if (experts < 1 || experts > maxRanks || experts % ep != 0 || layer.at("ep_size").integer() != ep)
            refuse("the {} experts of {} cannot be spread over {}", experts, path, counted(ep, "rank"));
        if (const std::optional<Index> version = stepOf(layer["checkpoint_format_version"]); version > 1)
            refuse("its AutoEP experts are in version {} of their format, and only version 1 is read", *version);
        autoEp.addBlock(path.empty() ? "" : path + ".", static_cast<int>(experts));
    }
    findRenamedModules(autoEp, reading.head["module"]);
    reportCustomNames(reading);
}

void readAutoEpExperts(Reading& reading) {
    const AutoEp& autoEp = *reading.details->autoEp;
    if (reading.stage3)
        return checkExpertRanks(reading);
    // At stage 2, the model file repeats its own rank's frozen experts.
    for (const ModelRank& rank : reading.ranks)
        if (const py::Value& frozen = rank.root["frozen_param_fragments"];
            frozen.isMapping() && reading.builder.isIntact(rank.file))
            for (const auto& [name, fragment] : frozen.items())
                if (autoEp.namesExperts(name.string()))
                    reading.builder.markDuplicates(rank.file, fragment);
    if (reading.universal && reading.inventory.experts.empty())
        return;
    ExpertFiles files(reading, reading.universal ? 1 : reading.topology().ep);
    for (int layer = 0; layer < std::ssize(autoEp.blocks()); ++layer)
        files.read(layer, autoEp.blocks()[layer]);
}

} // namespace shardscope::deepspeed
