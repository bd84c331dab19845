// These tests cover what a run reads besides its config: data files, and a model's config.json and weights.

#include "engine/analysis/values/damage.h"
#include "engine/containers/safetensors_file.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/launch/preflight.h"
#include "engine/support/text.h"
#include "tests/fixtures/run_fixtures.h"

#include <map>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

using Words = std::vector<std::string>;

constexpr auto tinyGpt2 = R"("model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 16)";
constexpr auto tinyLlama = R"("model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8,
    "num_attention_heads": 2, "max_position_embeddings": 64, "vocab_size": 256)";
constexpr auto llama3 = R"("rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4)";

/// The run's model is a folder with these keys in its config.json.
CheckedConfig onFolder(const Scratch& folder, const std::string& keys, Words assignments = {}) {
    replaceFile(folder / "config.json", "{" + keys + "}");
    assignments.insert(assignments.begin(), "model=" + folder.path().string());
    return checkConfig(tinyConfig(assignments), 1);
}

CheckedConfig inlined(const std::string& keys) {
    return checkConfig(tinyConfig({"model=null", "model={" + keys + "}"}), 1);
}

template <class Id>
std::string idsBelow(Index vocabulary) {
    std::vector<Id> ids(2000);
    for (Index at = 0; Id & id : ids)
        id = static_cast<Id>(1 + at++ * 7919 % (vocabulary - 1));
    return {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id)};
}

std::string repeated(std::string_view part, int times) {
    return join(Words(times, std::string(part)), "");
}

/// The file gets the model's parameters as zeros, and more tensors of the embedding's shape with one value each.
void writeWeights(const Scratch& folder, const RunConfig& config, const std::map<std::string, float>& more) {
    std::vector<SafetensorsEntry> entries;
    std::vector<float> values;
    const std::vector<ParameterSpec> parameters = modelSpecOf(config).parameters;
    for (const ParameterSpec& parameter : parameters) {
        entries.push_back({parameter.name, DType::F32, parameter.shape});
        values.insert(values.end(), elementsOf(parameter.shape), 0);
    }
    for (const auto& [name, value] : more) {
        entries.push_back({name, DType::F32, parameters.front().shape});
        values.insert(values.end(), elementsOf(parameters.front().shape), value);
    }
    replaceFile(folder / "model.safetensors",
                safetensorsHeader(entries, {}) +
                    std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
}

} // namespace

class TestRunInputs : public QObject {
    Q_OBJECT
private slots:
    void checksTheData_data() {
        QTest::addColumn<QByteArray>("file");
        QTest::addColumn<QByteArray>("content");
        QTest::addColumn<Words>("assignments");
        QTest::addColumn<QByteArray>("expected");
        const auto add = [](const char* file, const std::string& content, const char* expected,
                            Words assignments = {}) {
            QTest::newRow(file) << QByteArray(file) << QByteArray::fromStdString(content) << assignments
                                << QByteArray(expected);
        };
        const std::string text = repeated("The quick brown fox.\r\n\tAnd a dog.\n", 100);
        const std::string wide = repeated({"a\0b\0 \0", 6}, 500);
        const Words gpt2{"model.vocab_size=50257"};
        add("plain.txt", text, "");
        add("japanese.txt", repeated("吾輩は猫である。", 100), "");
        add("latin-1.txt", repeated("d\xe9j\xe0 vu ", 100), "");
        add("one-stray-byte.txt", text + '\0' + text, "");
        add("coloured.log", repeated("\x1b[31merror\x1b[0m\n", 100), "");
        add("short.txt", "too short", "short.txt has 9 tokens");
        add("utf-16.txt", "\xff\xfe" + wide, "is not plain text");
        add("utf-16-cyrillic.txt", repeated("\x34\x04\x30\x04", 500), "is not plain text");
        add("utf-16-kana.txt", "\xff\xfe" + repeated("\x42\x30", 500), "is not plain text");
        add("utf-16-at-the-end.txt", repeated(text, 1000) + wide, "is not plain text");
        add("repetitive.gz", std::string("\x1f\x8b\x08\0\0\0\0\0", 8) + std::string(9000, '\xaa'), "is not plain text");
        add("ids.dat", idsBelow<std::uint16_t>(50'257), "Files of token ids end in .bin or .npy");
        add("meant-as-bytes.dat", wide, "", {"data.dtype=uint8"});

        add("uint16.bin", idsBelow<std::uint16_t>(256), "");
        add("four-letters.bin", idsBelow<std::uint16_t>(5), "");
        add("zeros.bin", std::string(1000, '\0'), "");
        add("uint32.bin", idsBelow<std::uint32_t>(256), "Set data.dtype to uint32");
        add("uint32-declared.bin", idsBelow<std::uint32_t>(256), "", {"data.dtype=uint32"});
        add("uint32-of-many.bin", idsBelow<std::uint32_t>(128'256), "Set data.dtype to uint32",
            {"model.vocab_size=128256", "data.dtype=uint16"});
        add("int64.bin", idsBelow<std::int64_t>(50'257), "Set data.dtype to uint64", gpt2);
        add("int64-as-uint32.bin", idsBelow<std::int64_t>(256), "Set data.dtype to uint64", {"data.dtype=uint32"});
        add("int64-declared.bin", idsBelow<std::int64_t>(256), "", {"data.dtype=int64"});
        add("uint16-as-uint32.bin", idsBelow<std::uint16_t>(256), "beyond the vocabulary", {"data.dtype=uint32"});
        add("odd.bin", std::string(1001, '\0'), "do not divide into 2-byte ids");
        add("large.bin", std::string(1000, '\1'), "holds the token 257");
        add("text.bin", text, "holds text", gpt2);
        add("numpy.bin", "\x93NUMPY" + idsBelow<std::uint16_t>(256), "is a NumPy file", gpt2);
        add("torch.bin", "PK\3\4" + idsBelow<std::uint16_t>(256), "is an archive", gpt2);
        add("text.npy", text, "is no NumPy file");
        add("validated-on-text.bin", idsBelow<std::uint16_t>(256), "the other data file holds token ids",
            {gpt2[0], "data.validation=corpus.txt"});
    }

    void checksTheData() {
        QFETCH(QByteArray, file);
        QFETCH(QByteArray, content);
        QFETCH(Words, assignments);
        QFETCH(QByteArray, expected);
        const Scratch scratch;
        assignments.push_back("data.train=" + (scratch / file.toStdString()).string());
        const RunConfig config = checkConfig(tinyConfig(assignments), 1).config;
        std::vector<Finding> findings;
        checkData(config, findings);
        VERIFY_CONTAINS(textOf(findings), "error bad_data: data.train: cannot open");
        replaceFile(config.data.train, content.toStdString());
        findings.clear();
        checkData(config, findings);
        QVERIFY2(hasError(findings) != expected.isEmpty(), textOf(findings).c_str());
        VERIFY_CONTAINS(textOf(findings), expected.toStdString());
    }

    void aPretrainedModelGetsTextOnlyIfItsTokensAreBytes() {
        const Scratch folder;
        const auto findingsOn = [&](const std::string& keys, const Words& assignments = {}) {
            std::vector<Finding> findings;
            checkData(onFolder(folder, keys, assignments).config, findings);
            return textOf(findings);
        };
        const char* refusal = "error bad_data: data.train: corpus.txt would be read as bytes";
        VERIFY_CONTAINS(findingsOn(tinyGpt2), refusal);
        QCOMPARE(findingsOn(tinyGpt2, {"data.dtype=uint8"}), "");
        QCOMPARE(findingsOn(tinyLlama), "");
        replaceFile(folder / "tokenizer.json", R"({"model": {"vocab": {"a": 64, "b": 65}}})");
        QCOMPARE(onFolder(folder, tinyLlama, {}).config.model.family, ModelFamily::External);
        QCOMPARE(onFolder(folder, tinyLlama, {"data.dtype=uint8"}).config.model.family, ModelFamily::Llama);
    }

    void aModelThatLearntFromTokensIsNotResumedOnText() {
        const Scratch saved;
        const auto refuses = [&](const char* trainedOn, const Words& assignments) {
            std::vector<Finding> findings;
            checkResumedData(checkConfig(tinyConfig(assignments), 1).config, saved / "global_step3", trainedOn,
                             findings);
            return hasError(findings);
        };
        QVERIFY(refuses("ids.npy", {"model.vocab_size=999"}));
        QVERIFY(!refuses("book.txt", {"model.vocab_size=999"}));
        QVERIFY(!refuses("", {}));
        replaceFile(saved / "vocab.json", R"({"a": 64})");
        QVERIFY(refuses("", {}));
        QVERIFY(!refuses("", {"data.dtype=uint8"}));
    }

    void readsRotationsAsTransformersDoes() {
        const Scratch folder;
        const auto modelOf = [&](const std::string& keys, const Words& assignments = {}) {
            const CheckedConfig checked = onFolder(folder, fmt::format("{}, {}", tinyLlama, keys), assignments);
            refuseErrors(checked.findings);
            return checked.config.model;
        };
        const std::string scaled = fmt::format(R"("rope_scaling": {{{}}})", llama3);
        const std::string newer = R"("rope_parameters": {"rope_type": "default", "rope_theta": 500})";
        QCOMPARE(modelOf(scaled).ropeScaling->originalPositions, 64);
        QCOMPARE(modelOf(scaled + R"(, "original_max_position_embeddings": 16)").ropeScaling->originalPositions, 16);
        QCOMPARE(modelOf(newer + R"(, "rope_theta": 7, "rope_scaling": null)").ropeTheta, 500);
        QCOMPARE(modelOf(newer + ", " + scaled).ropeTheta, 10'000);
        QVERIFY(modelOf(newer + ", " + scaled).ropeScaling);

        // The run's own keys win in either spelling.
        QCOMPARE(modelOf(newer, {"model.rope_theta=9"}).ropeTheta, 9);
        QCOMPARE(modelOf(newer, {"model.rope_theta=9"}).huggingFace["rope_parameters"]["rope_theta"].number(), 9);
        QCOMPARE(modelOf(scaled + R"(, "rope_theta": 7)", {"model.rope_parameters.rope_theta=9"}).ropeTheta, 9);
        const ModelConfig stretched = modelOf(newer, {fmt::format("model.rope_scaling={{{}}}", llama3)});
        QVERIFY(stretched.ropeScaling && stretched.ropeTheta == 500);
        QVERIFY(!modelOf(scaled, {"model.rope_scaling=null"}).ropeScaling);

        QCOMPARE(modelOf(R"("pad_token_id": -1)").paddingToken, 255);
        QVERIFY(!modelOf(R"("pad_token_id": 2)", {"model.pad_token_id=null"}).paddingToken);
        QCOMPARE(onFolder(folder, R"("model_type": "gpt2", "num_attention_heads": 2)", {"model.n_head=4"})
                     .config.model.heads,
                 4);
    }

    void refusesModelsThatTransformersWouldBuildDifferently() {
        const Scratch folder;
        for (const char* key :
             {R"("is_causal": false)", R"("layer_types": ["sliding_attention"])", R"("attention_chunk_size": 4)",
              R"("pad_token_id": 256)", R"("rope_scaling": {"type": "linear", "factor": 2})",
              R"("rope_parameters": {"rope_type": "llama3"})",
              R"("rope_parameters": {"full_attention": {"rope_theta": 9}})"}) {
            const std::string keys = fmt::format("{}, {}", tinyLlama, key);
            QVERIFY2(hasError(onFolder(folder, keys).findings) && hasError(inlined(keys).findings), key);
        }
        const auto findingsOn = [](const char* model, const char* keys) {
            return textOf(inlined(fmt::format("{}, {}", model, keys)).findings);
        };
        VERIFY_CONTAINS(findingsOn(tinyGpt2, R"("is_causal": false)"), "error unsupported_key: model.is_causal");
        VERIFY_CONTAINS(findingsOn(tinyGpt2, R"("num_attention_heads": 4)"), "error conflicting_keys: model.n_head");
        VERIFY_CONTAINS(findingsOn(tinyLlama, R"("rope_theta": 7, "rope_parameters": {"rope_theta": 9})"),
                        "error conflicting_keys: model.rope_theta");
        VERIFY_CONTAINS(findingsOn(tinyLlama, R"("rope_scaling": {"factor": 8})"),
                        "error unknown_key: model.rope_scaling.factor");
    }

    void aFoldersOwnKeysPassAndMisspeltOverridesDoNot() {
        const Scratch folder;
        const std::string published = std::string(tinyLlama) + R"(, "_name_or_path": "x", "is_llama_config": true,
            "rope_interleaved": false, "rope_scaling": null, "pretraining_tp": 1, "torch_dtype": "bfloat16",
            "transformers.js_config": {}, "is_causal": true, "layer_types": ["full_attention"], "max_length": 20)";
        QCOMPARE(textOf(inlined(published).findings), "");
        QCOMPARE(textOf(onFolder(folder, published).findings), "");
        const CheckedConfig vendors = onFolder(folder, published + R"(, "trained_by": "us")");
        QVERIFY(!hasError(vendors.findings));
        QCOMPARE(vendors.config.model.huggingFace["trained_by"].string(), "us");
        VERIFY_CONTAINS(textOf(onFolder(folder, published, {"model.attention_dropot=0.1"}).findings),
                        "error unknown_key: model.attention_dropot");
    }

    void everyPretrainedWeightIsUsedOrNamed() {
        const Scratch folder;
        const std::string keys = std::string(tinyGpt2) + R"(, "vocab_size": 256)";
        const auto verdictOn = [&](const std::map<std::string, float>& more, const Words& assignments = {}) {
            writeWeights(folder, onFolder(folder, keys).config, more);
            std::vector<Finding> findings;
            const std::string error =
                errorOf([&] { checkPretrainedWeights(onFolder(folder, keys, assignments).config, findings); });
            return error + textOf(findings);
        };
        QCOMPARE(verdictOn({{"lm_head.weight", 0}, {"transformer.h.0.attn.bias", 1}}), "");
        VERIFY_CONTAINS(verdictOn({{"lm_head.weight", 1}}), "--set model.tie_word_embeddings=false");
        QCOMPARE(verdictOn({{"lm_head.weight", 1}}, {"model.tie_word_embeddings=false"}), "");
        VERIFY_CONTAINS(verdictOn({}, {"model.tie_word_embeddings=false"}), "it lacks lm_head.weight");
        VERIFY_CONTAINS(verdictOn({{"transformer.h.2.ln_1.weight", 1}}), "the model lacks its transformer.h.2.ln_1");
        VERIFY_CONTAINS(verdictOn({}, {"model.n_head=4"}), "its n_head is 2, not 4");
        VERIFY_CONTAINS(verdictOn({}, {"model.n_layer=1"}), "warning dropped_weights");
        VERIFY_CONTAINS(verdictOn({{"score.weight", 1}}), "left out: score.weight");
    }
};

TEST_CLASS(TestRunInputs)
#include "test_run_inputs.moc"
