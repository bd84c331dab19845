// Random models go through random chains of layouts. SHARDSCOPE_SEEDS=N tries more of them.

#include "engine/conversion/execute.h"
#include "engine/conversion/planning.h"
#include "engine/formats/open.h"
#include "engine/layout/tensor_reader.h"
#include "engine/storage/memory_store.h"
#include "tests/fixtures/testing.h"

#include <deque>
#include <map>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

enum class Family { Dense, Pipeline, Experts };

constexpr auto rules = R"({"vocabulary_size": 11, "vocabulary_multiple": 2, "rules": [
    {"pattern": ".*words.weight", "split": 0, "vocabulary": true},
    {"pattern": ".*qkv.weight", "split": 0, "parts": [2, 1, 1]},
    {"pattern": ".*gated.weight", "split": 0, "parts": [1, 1]},
    {"pattern": ".*out.weight", "split": 1},
    {"pattern": ".*out.bias", "split": "sum"},
    {"pattern": ".*norm.weight", "split": "average"},
    {"pattern": ".*", "split": "replicated"}]})";

/// A case holds a model in memory, and draws the layouts of its chain.
class Case {
public:
    explicit Case(unsigned seed) : m_random(seed), m_family(static_cast<Family>(seed % 3)) {
        m_precision = among<DType>({DType::F32, DType::BF16, DType::F16});
        m_layout.state.step = 5;
        for (int group = 0; group < 2; ++group)
            m_layout.state.groups.push_back({py::makeDict({{"lr", 0.5}, {"weight_decay", 0.1 * group}}), {}, 5});
        const bool isPipeline = m_family == Family::Pipeline;
        const Index width = upTo(5);
        add(isPipeline ? "tied_modules.embed.words.weight" : "words.weight", {11, width}, TensorKind::Trainable);
        if (!isPipeline)
            m_layout.tensors.back().aliases = {"head.weight"};
        for (int layer = 1; layer <= 4; ++layer) {
            const std::string prefix = fmt::format("{}{}.", isPipeline ? "" : "layers.", layer);
            add(prefix + "norm.weight", {width}, TensorKind::Trainable);
            add(prefix + "attention.qkv.weight", {16, width}, TensorKind::Trainable);
            add(prefix + "gated.weight", {8 * upTo(2), width},
                among<TensorKind>({TensorKind::Trainable, TensorKind::Frozen}));
            add(prefix + "out.weight", {width, 4 * upTo(3), upTo(2)}, TensorKind::Trainable);
            add(prefix + "out.bias", {width}, TensorKind::Trainable);
            add(prefix + "odd", among<Shape>({{}, {0}, {1}, {upTo(40)}, {3, 0, 2}}),
                among<TensorKind>({TensorKind::Trainable, TensorKind::Frozen, TensorKind::Buffer}));
            for (int expert = 0; m_family == Family::Experts && layer % 2 == 0 && expert < 4; ++expert) {
                add(fmt::format("{}deepspeed_moe.experts.deepspeed_experts.{}.up", prefix, expert), {width, 7},
                    TensorKind::Trainable);
                add(fmt::format("{}deepspeed_moe.experts.deepspeed_experts.{}.bias", prefix, expert), {7},
                    TensorKind::Trainable);
            }
        }
        const py::Value zero = py::makeDict({{"round_robin_gradients", upTo(3) == 1}});
        m_layout.state.other = py::makeDict({{"ds_config", py::makeDict({{"zero_optimization", zero}})}});
    }

    const Layout& model() const { return m_layout; }
    Index memory() { return among<Index>({32 << 10, 1 << 20}); }

    ReshapeRequest nextTarget() {
        ReshapeRequest options{.format = among<std::string>({"deepspeed", "deepspeed", "deepspeed", "deepspeed",
                                                             "universal", "dcp", "ort", "safetensors", "torch"}),
                               .dp = static_cast<int>(upTo(7))};
        if (options.format != "deepspeed" && options.format != "universal")
            return options;
        const bool isUniversal = options.format == "universal";
        options.tp = isUniversal ? 1 : among<int>({1, 1, 2, 4});
        options.zeroStage = m_family == Family::Dense      ? upTo(4) - 1
                            : m_family == Family::Pipeline ? upTo(2) - 1
                                                           : upTo(2);
        options.subGroupSize = among<Index>({1, 9, 60, 1'000'000});
        options.maxGroupSize = among<Index>({1, 30, 1'000'000});
        if (m_family == Family::Pipeline) {
            options.pp = static_cast<int>(upTo(4));
            options.partition = among<std::string>({"", "", "uniform"});
        }
        if (m_family == Family::Experts) {
            options.ep = isUniversal ? 1 : std::max(among<int>({1, 2, 4}), *options.tp);
            options.dp = *options.ep * static_cast<int>(upTo(3));
        }
        return options;
    }

private:
    Index upTo(Index most) { return 1 + static_cast<Index>(m_random() % most); }

    template <class T>
    T among(const std::vector<T>& choices) {
        return choices[upTo(std::ssize(choices)) - 1];
    }

    void addContent(Tensor& tensor, std::string_view role, DType dtype) {
        std::vector<float> values(elementsOf(tensor.shape));
        for (float& value : values)
            value = std::normal_distribution<float>()(m_random);
        std::vector<std::byte>& bytes = m_buffers.emplace_back(bytesOf(dtype, std::ssize(values)) + 1);
        convertElements(DType::F32, reinterpret_cast<const std::byte*>(values.data()), dtype, bytes.data(),
                        std::ssize(values));
        const Address address{static_cast<FileId>(m_layout.files.size()), 0};
        const Location file = m_store->lend(std::to_string(address.file), std::span(bytes).first(bytes.size() - 1));
        m_layout.files.push_back(
            {.name = tensor.name, .location = file, .stamp = file.stamp(), .records = {{0, file.stamp().size}}});
        tensor.content(role, dtype).replicas = {
            {{fullSlice(tensor.shape), Placement::single(std::ssize(values), address)}}};
    }

    void add(const std::string& name, const Shape& shape, TensorKind kind) {
        Tensor& tensor = m_layout.tensors.emplace_back(Tensor{name, kind, shape});
        if (kind != TensorKind::Trainable)
            return addContent(tensor, role::weight, m_precision);
        for (const std::string_view role : {role::master, role::expAvg, role::expAvgSq})
            addContent(tensor, role, DType::F32);
        tensor.precision = m_precision;
        tensor.group = shape.size() > 1 ? 0 : 1;
        m_layout.state.groups[*tensor.group].members.push_back(m_layout.tensors.size() - 1);
    }

    std::mt19937 m_random;
    Family m_family;
    DType m_precision;
    Layout m_layout;
    std::shared_ptr<MemoryStore> m_store = std::make_shared<MemoryStore>();
    std::deque<std::vector<std::byte>> m_buffers;
};

/// The facts are everything that must survive a conversion, each under a name that says what it is.
std::map<std::string, std::string> factsOf(const Layout& layout) {
    std::map<std::string, std::string> facts{{"step", std::to_string(layout.state.step.value_or(-1))}};
    SourceFiles files(layout);
    TensorReader reader(files);
    for (const Tensor& tensor : layout.tensors) {
        facts[tensor.name] =
            fmt::format("{} {} {}", formatShape(tensor.shape), nameOf(tensor.kind), tensor.aliases.size());
        for (const Content& content : tensor.contents) {
            if (!role::isMoment(content.role) && &content != tensor.bestWeights())
                continue;
            std::vector<float> values(elementsOf(tensor.shape));
            reader.read({tensor, content}, {0, std::ssize(values)}, values.data());
            facts[tensor.name + " " + (role::isMoment(content.role) ? content.role : "weights")].assign(
                reinterpret_cast<const char*>(values.data()), values.size() * 4);
        }
    }
    for (const ParameterGroup& group : layout.state.groups) {
        std::string dense;
        std::string experts;
        for (const std::size_t member : group.members)
            (layout.tensors[member].name.find("experts") == std::string::npos ? dense : experts) +=
                layout.tensors[member].name + " ";
        facts["group " + toText(py::describe(group.hyperparameters))] =
            dense + experts + std::to_string(group.step.value_or(-1));
    }
    return facts;
}

std::shared_ptr<const Layout> withRules(Layout layout) {
    layout.rules = rules;
    return std::make_shared<const Layout>(std::move(layout));
}

std::string describe(const ReshapeRequest& options) {
    return fmt::format(" -> {} dp {} tp {} pp {} ep {} stage {}", options.format, *options.dp, options.tp.value_or(0),
                       options.pp.value_or(0), options.ep.value_or(0), options.zeroStage.value_or(-1));
}

} // namespace

class TestChains : public QObject {
    Q_OBJECT

private slots:
    void everyBitSurvives_data() {
        QTest::addColumn<int>("seed");
        for (int seed = 0; seed < std::max(qEnvironmentVariableIntValue("SHARDSCOPE_SEEDS"), 30); ++seed)
            QTest::addRow("%d", seed) << seed;
    }

    void everyBitSurvives() {
        const Scratch scratch;
        QFETCH(int, seed);
        Case chain(seed);
        const auto expected = factsOf(chain.model());
        auto layout = withRules(chain.model());
        // Odd seeds never touch the disk, which shows that no format needs a file system.
        const Location root = seed % 2 == 0 ? Location(scratch.path()) : std::make_shared<MemoryStore>()->root();
        std::string path;
        for (int step = 0; step < 6; ++step) {
            const ReshapeRequest options = chain.nextTarget();
            path += describe(options);
            std::map<std::string, std::string> found;
            const std::string error = errorOf([&] {
                Task task;
                const bool isMerge = options.format == "safetensors" || options.format == "torch";
                const std::string name = options.format == "torch" ? "out.pt" : "out.safetensors";
                const Plan plan(layout, isMerge ? proposeMerge(*layout, {.destination = name, .optimizer = true})
                                                : proposeReshape(*layout, options));
                if (!plan.target().dropped.empty())
                    fail("{}", plan.target().dropped.front());
                const Location destination = root / std::to_string(step);
                execute(plan, destination, {.sync = false, .memory = chain.memory()}, task);
                layout = withRules(openCheckpoint(destination));
                requireWhole(*layout);
                found = factsOf(*layout);
            });
            QVERIFY2(error.empty(), (path + ": " + error).c_str());
            for (const auto& [name, value] : expected)
                QVERIFY2(found[name] == value, (path + ": " + name).c_str());
            QCOMPARE(found.size(), expected.size());
        }
    }

    void aPlanWritesEachElementOnceAndItsFlowsAddUp() {
        const auto source = std::make_shared<const Layout>(openCheckpoint(checkpointCase("zero1-fp32-dp12")));
        const Plan plan(source, proposeReshape(*source, {.dp = 5, .zeroStage = 3}));
        std::map<std::string, std::vector<int>> writes;
        Index bytes = 0;
        for (FileId file = 0; file < std::ssize(plan.target().layout.files); ++file) {
            for (const Fill& fill : plan.fillsOf(file)) {
                bytes += fill.bytes();
                if (fill.content->role != role::expAvg)
                    continue;
                std::vector<int>& counts =
                    writes.try_emplace(fill.tensor->name, elementsOf(fill.tensor->shape)).first->second;
                for (Index element = fill.range.begin; element < fill.range.end; ++element)
                    ++counts[element];
            }
        }
        QCOMPARE(writes.size(), 14U);
        for (const auto& [name, counts] : writes)
            QCOMPARE(std::ranges::count(counts, 1), std::ssize(counts));
        for (const Flow& flow : plan.flows()) {
            QVERIFY(flow.sourceRank < 12 && flow.targetRank < 5);
            bytes -= flow.bytes;
        }
        QCOMPARE(bytes, 0);
    }
};

TEST_CLASS(TestChains)
#include "test_chains.moc"
