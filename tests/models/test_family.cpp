// interop/test_families.py has transformers judge the built-in families.

#include "engine/models/family.h"
#include "engine/models/split_rules.h"
#include "engine/support/text.h"
#include "tests/fixtures/testing.h"

#include <set>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

Family familyWith(const std::string& keys) {
    return parseFamily(R"({"version": 1, "family": {"name": "Toy", )" + keys + "}}", "toy.json");
}

ModelSpec specWith(const std::string& members) {
    return familyWith(R"("modules": {"model": [)" + members + "]}")
        .specFor(Json::Object{{"a", 7}, {"b", 2}, {"none", 0}, {"negative", -1}, {"yes", true}});
}

} // namespace

class TestFamily : public QObject {
    Q_OBJECT
private slots:
    void computesSizesAsPythonDoes() {
        const ModelSpec spec = specWith(R"({"name": "w", "shape": ["a + 3 * b + 1", "a * b / 4", "a / b * b"]})");
        QCOMPARE(spec.parameters.at(0).shape, (Shape{14, 3, 6}));
    }

    void putsExpertsInTheLastLayerOfEachInterval() {
        const Json config = parseJson(R"({"n_layer": 5, "n_embd": 4, "n_positions": 8, "vocab_size": 9,
                                          "moe.num_experts": 2, "moe.layer_interval": 2})",
                                      "config");
        std::vector<std::string> found;
        for (const ModelSpec spec = familyOf("gpt2")->specFor(config); const ParameterSpec& each : spec.parameters)
            if (each.name.ends_with("c_fc.bias"))
                found.push_back(fmt::format("{}:{}", each.layer, each.expert));
        QCOMPARE(join(found, " "), "0:-1 1:0 1:1 2:-1 3:0 3:1 4:-1");
    }

    void refusesMalformedFiles() {
        VERIFY_CONTAINS(errorOf([] { parseFamily(R"({"version": 2, "family": {"name": "Toy"}})", "toy.json"); }),
                        R"(toy.json: a family file needs "version": 1)");
        for (const auto& [keys, message] :
             std::map<std::string, std::string>{{R"("model_type": "toy")", "toy.json: the key 'model_type' is unknown"},
                                                {R"("model_types": "toy")", "model_types: expected a list"},
                                                {R"("detect": "*")", R"("detect" cannot be used)"},
                                                {R"("saved_experts": {"module": "mlp"})", R"("saved_experts" needs)"},
                                                {R"("modules": {"mlp": [], "mlp": []})", "'mlp' is defined twice"},
                                                {R"("modules": {"mlp": []})", "lists no parameters"}})
            VERIFY_CONTAINS(errorOf([text = keys] { familyWith(text).specFor({}); }), message);
    }

    void refusesMalformedMembers() {
        for (const auto& [members, message] : std::map<std::string, std::string>{
                 {R"({"name": "w"})", R"(either a "shape" or a "module")"},
                 {R"({"name": "w", "shape": [], "if": "yes"})", "the key 'if' is unknown"},
                 {R"({"name": "loop", "module": "model"})", "no module 'model' is defined above it"},
                 {R"({"name": "w", "shape": [], "layers": "a"})", "only a module repeats"},
                 {R"({"name": "w", "shape": [], "tied_to": "v"})", R"(both "tied_to" and "tied_if")"},
                 {R"({"name": "v", "shape": ["a"]}, {"name": "w", "shape": ["b"], "tied_to": "v", "tied_if": "yes"})",
                  "no earlier parameter of its shape"},
                 {R"({"name": "w", "shape": ["2 * c"]})", "Toy model cannot be described: 'c' must be a size"},
                 {R"({"name": "w", "shape": ["negative"]})", "must be a size, not -1"},
                 {R"({"name": "w", "shape": ["a / none"]})", "divides by zero"},
                 {R"({"name": "w", "shape": [], "only_if": "yse"})", "'yse' must be true or false"}})
            VERIFY_CONTAINS(errorOf([text = members] { specWith(text); }), message);
    }

    void builtInFamiliesAreUnambiguousRuleFiles() {
        std::set<int> priorities;
        for (const Family& family : families()) {
            QVERIFY2(family.detect.empty() || priorities.insert(family.priority).second, family.name.c_str());
            for (const std::string& type : family.modelTypes)
                QCOMPARE(familyOf(type)->name, family.name);
            const py::Value settings =
                py::makeDict({{"num_attention_heads", Index{4}}, {"num_key_value_heads", Index{2}}});
            if (!family.detect.empty() || family.ruleFile.find("rules"))
                QCOMPARE(errorOf([&] { SplitRules(settings, toText(family.ruleFile), {}); }), "");
        }
    }

    void theHigherPriorityDecides() {
        const Tensor attention{"3.self_attention.query_key_value.weight"};
        const Tensor bloomsNorm{"1.word_embeddings.norm.weight"};
        const Tensor norm{"3.input_layernorm.weight"};
        QVERIFY(SplitRules({}, "", {&attention}).ruleFor(norm).split.kind == SplitKind::Replicated);
        QVERIFY(SplitRules({}, "", {&attention, &bloomsNorm}).ruleFor(norm).split.kind == SplitKind::Average);
    }
};

TEST_CLASS(TestFamily)
#include "test_family.moc"
