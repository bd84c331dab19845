// These tests cover all that happens before launch: configs, their checks, and the predictions.

#include "engine/analysis/values/damage.h"
#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/examples.h"
#include "engine/runs/config/prediction.h"
#include "engine/runs/launch/preflight.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"
#include "tests/fixtures/run_fixtures.h"

using namespace shardscope;
using namespace shardscope::testing;

namespace {

CheckedConfig check(const std::vector<std::string>& assignments, int ranks = 2,
                    DeviceChoice device = DeviceChoice::Cpu) {
    return checkConfig(tinyConfig(assignments), ranks, device);
}

std::vector<std::string> wordsOf(const char* text) {
    return *text ? split(text, ' ') : std::vector<std::string>();
}

} // namespace

class TestRunConfig : public QObject {
    Q_OBJECT
private slots:
    void readsAConfigAsPeopleWriteIt() {
        const Scratch scratch;
        replaceFile(scratch / "c.json", "\xEF\xBB\xBF{ // comment\r\n \"steps\": 5, \"steps\": 4e1, /* more */\r\n"
                                        "\"data\": {\"train\": \"my text.txt\",}, \"train_batch_size\": \"auto\",\r\n"
                                        "\"model\": {\"model_type\": \"GPT2\", \"n_embd\": 48, \"n_head\": 4},"
                                        "\"optimizer\": {\"type\": \"adamw\", \"params\": {\"lr\": \"auto\"}},"
                                        "\"zero_optimization\": {\"stage\": 3, \"reduce_bucket_size\": \"auto\","
                                        "\"sub_group_size\": 5e8, \"offload_param\": {\"device\": \"cpu\"}},}");
        std::vector<Finding> findings;
        const CheckedConfig checked = checkConfig(readConfigFile(scratch / "c.json", findings), 3);
        QVERIFY2(!hasError(checked.findings), textOf(checked.findings).c_str());
        const RunConfig& config = checked.config;
        QCOMPARE(config.steps, 40);
        QCOMPARE(config.data.train, fs::canonical(scratch.path()) / "my text.txt");
        QCOMPARE(config.batch.total, 24);
        QCOMPARE(config.optimizer.learningRate, 5e-5);
        QCOMPARE(config.zero.reduceBucketSize, 48 * 48);
        QCOMPARE(toText(config.deepspeed["zero_optimization"]["sub_group_size"]), "500000000");
        VERIFY_CONTAINS(textOf(findings), "steps: given twice");
        VERIFY_CONTAINS(textOf(checked.findings), "zero_optimization.offload_param: ignored");
        VERIFY_CONTAINS(textOf(checked.findings), "optimizer.params.lr: \"auto\" is 0.00005");
    }

    void loadsPublicConfigs() {
        if (publicPath("configs").empty())
            QSKIP("SHARDSCOPE_PUBLIC_DATA is not set");
        int count = 0;
        for (const fs::directory_entry& entry : fs::directory_iterator(publicPath("configs"))) {
            std::vector<Finding> findings;
            Json document = readConfigFile(entry.path(), findings);
            const Json ours = tinyConfig();
            for (const char* key : {"model", "data", "steps"})
                document.set(key, ours[key]);
            const CheckedConfig checked = checkConfig(document, 2);
            // This one spells cuda_aware as DeepSpeed refuses it, and freezes at step 2 of a warm-up of 5,000.
            const bool faulty = entry.path().filename() == "1bit_deepspeed.json";
            QVERIFY2(hasError(checked.findings) == faulty, (entry.path().string() + textOf(checked.findings)).c_str());
            for (const auto& [key, value] : flattenConfig(document))
                if (key.find("offload_optimizer") != std::string::npos)
                    VERIFY_CONTAINS(textOf(checked.findings), "offload_optimizer: ignored");
            ++count;
        }
        QVERIFY(count > 0);
    }

    void reportsWhatIsWrong_data() {
        QTest::addColumn<QByteArray>("assignments");
        QTest::addColumn<QByteArray>("expected");
        const auto add = [](const char* assignments, const char* expected) {
            QTest::newRow(assignments) << QByteArray(assignments) << QByteArray(expected);
        };
        add("optimizer.type=OneBitAdam", "error bad_combination: zero_optimization.stage");
        add("optimizer.type=OneBitLamb zero_optimization.stage=1", "error bad_combination: zero_optimization.stage");
        add("optimizer.type=ZeroOneAdam zero_optimization.stage=1", "error bad_combination: zero_optimization.stage");
        add("optimizer.type=OneBitAdam zero_optimization.stage=1", "note own_design");
        add("moe.num_experts=4 zero_optimization.stage=3", "error bad_combination");
        add("moe.num_experts=4 moe.ep_size=4", "error bad_value: moe.ep_size: 4 must divide both the 2 ranks");
        add("optimizer.type=null", "warning auto_value: optimizer.type: not given");
        add("optimizer.type=SGD", "'SGD' is not supported");
        add("train_batch_size=7", "Choose a batch that 2 divides");
        add("optimizer.params.amsgrad=true", "error unsupported_key: optimizer.params.amsgrad");
        add("zero_optimization.zero_quantized_weights=true", "error unsupported_key");
        add("curriculum_learning.enabled=true", "error unsupported_key: curriculum_learning");
        add("fp16.enabled=true bf16.enabled=true", "choose one");
        add("optimizer.params.lr=-1", "optimizer.params.lr: must be at least 0");
        add("steps=1.5", "error bad_value: steps");
        add("model.n_head=3", "3 heads do not divide");
        add("data.sequence_length=32", "more than the model's 31 positions");
        add("gradient_cliping=1", "error unknown_key: gradient_cliping: no such key is known here Did you mean "
                                  "gradient_clipping?");
        for (const std::string key :
             {"learning_rate", "model.n_heads", "data.validaton", "optimizer.param", "optimizer.params.weight-decay",
              "scheduler.params.warmup_steps", "fp16.enable", "zero_optimization.Stage", "moe.topk"})
            add((key + "=1").c_str(), ("error unknown_key: " + key).c_str());
        add("bf16.enabled=false bfloat16.enabled=true", "error conflicting_keys: bfloat16");
        add("scheduler.type=WarmupCosineLR scheduler.params.warmup_max_lr=0.5", "rises to the optimizer's lr");
        add("scheduler.params.warmup_min_ratio=0.5", "error unsupported_key: scheduler.params.warmup_min_ratio");
        add(R"(scheduler.params.warmup_max_lr=0.01 optimizer.param_groups=[{"params":"*.bias","lr":1}])",
            "error conflicting_keys: scheduler.params.warmup_max_lr: 0.01 would replace the lr of 1");
        add(R"(optimizer.param_groups=[{"params":"*"},{"params":"*.bias","lr":1}])",
            "error conflicting_keys: optimizer.param_groups.1.params");
        add("optimizer.type=OneBitLamb zero_optimization.stage=0 optimizer.params.freeze_step=3",
            "error freeze_in_warmup: optimizer.params.freeze_step: the variance would freeze at step 3");
        add("optimizer.type=ZeroOneAdam optimizer.params.var_freeze_step=5 scheduler.params.warmup_num_steps=9",
            "Set it to 9 or later");
        add("optimizer.type=OneBitAdam optimizer.params.freeze_step=5 scheduler.params.warmup_num_steps=null",
            "Lower scheduler.params.warmup_num_steps");
        add("optimizer.type=OneBitAdam scheduler.params.warmup_num_steps=9", "9 is a usual choice here");
        add("optimizer.type=OneBitAdam zero_optimization.stage=0 scheduler.params.warmup_type=null",
            "warning steep_warmup");
        add("optimizer.type=OneBitAdam zero_optimization.stage=0", "warning never_compresses");
        add("optimizer.params.comm_backend_name=nccl", "note backend_fallback");
        add("optimizer.param_groups=[{\"params\":\"*.bais\"}]", "'*.bais' matches no parameter");
    }

    void reportsWhatIsWrong() {
        QFETCH(QByteArray, assignments);
        QFETCH(QByteArray, expected);
        QCOMPARE(textOf(check({}).findings), "");
        VERIFY_CONTAINS(textOf(check(wordsOf(assignments)).findings), expected.toStdString());
    }

    void acceptsWhatCannotChangeTheResult() {
        for (const char* assignments :
             {"_comment=mine optimizer.params._why=tuned //=old $schema=x", "bf16.loss_scale=0 fp16.opt_level=O2",
              "zero_optimization.max_live_parameters=1e9 managed_gradient_accumulation=true",
              "scheduler.type=WarmupCosineLR scheduler.params.warmup_max_lr=auto scheduler.params.warmup_min_lr=0",
              "optimizer.type=OneBitAdam zero_optimization.stage=0 optimizer.params.freeze_step=4"}) {
            const CheckedConfig checked = check(wordsOf(assignments));
            QVERIFY2(!hasError(checked.findings), textOf(checked.findings).c_str());
        }
        QCOMPARE(check({"zero_optimization.param_persistence_threshold=7"}).config.zero.paramPersistenceThreshold, 7);
    }

    void takesDeepSpeedsDefaults() {
        const auto decayOf = [](const char* assignments) {
            return check(wordsOf(assignments)).config.optimizer.weightDecay;
        };
        QCOMPARE(decayOf(""), 0.0);
        QCOMPARE(decayOf("optimizer.params.torch_adam=true"), 0.01);
        QCOMPARE(decayOf("optimizer.params.torch_adam=true optimizer.type=Adam"), 0.01);
        QCOMPARE(decayOf("optimizer.params.torch_adam=true optimizer.type=Adam optimizer.params.adam_w_mode=false"),
                 0.0);
        QCOMPARE(decayOf("optimizer.params.torch_adam=true optimizer.params.weight_decay=auto"), 0.0);
        QCOMPARE(check({"fp16.enabled=true"}).config.lossScale.hysteresis, 2);
        QCOMPARE(
            check({"fp16.enabled=true", "fp16.hysteresis=3", "zero_optimization.stage=0"}).config.lossScale.hysteresis,
            1);
        QVERIFY(check({"bf16.enabled=true"}).config.checkGradOverflow);
        QVERIFY(!check({"bf16.enabled=true", "bf16.check_grad_overflow=false"}).config.checkGradOverflow);
    }

    void derivesTheBatchAsDeepSpeedDoes() {
        const BatchConfig batch = check({"train_batch_size=24", "train_micro_batch_size_per_gpu=3"}).config.batch;
        QCOMPARE(batch.accumulation, 4);
        QCOMPARE(check({"train_batch_size=null", "train_micro_batch_size_per_gpu=3", "gradient_accumulation_steps=5"})
                     .config.batch.total,
                 30);
    }

    void examplesHaveNoWarnings() {
        const std::vector<ConfigText> presets = examplePresets(examplePath(""));
        QCOMPARE(presets.size(), 7U);
        for (const ConfigText& preset : presets) {
            std::vector<Finding> findings;
            const CheckedConfig checked = checkConfig(parseConfig(preset.text, preset.name, "/elsewhere", findings), 2);
            findings = checked.findings;
            checkData(checked.config, findings);
            std::erase_if(findings, [](const Finding& finding) { return finding.severity == Severity::Note; });
            QCOMPARE(textOf(findings), "");
        }
    }

    void editsTextInPlace_data() {
        QTest::addColumn<QByteArray>("before");
        QTest::addColumn<QByteArray>("assignment");
        QTest::addColumn<QByteArray>("after");
        const auto add = [](const char* name, QByteArray before, QByteArray assignment, QByteArray after) {
            QTest::newRow(name) << before << assignment << after;
        };
        add("replace", "{/* \"a\": { */ \"s\": \"}\\\"\", \"a\": {\"b\": 1/*x*/}}", "a.b=2",
            "{/* \"a\": { */ \"s\": \"}\\\"\", \"a\": {\"b\": 2/*x*/}}");
        add("last duplicate", R"({"a": 1, "a": [2, {"a": 3}]})", "a=4", R"({"a": 1, "a": 4})");
        add("append", "{\r\n  \"a\": 1 // one\r\n}", "b.c=true",
            "{\r\n  \"a\": 1, // one\r\n  \"b\": {\"c\": true}\r\n}");
        add("trailing comma", R"({"a": 1,})", "b=2", R"({"a": 1, "b": 2})");
        add("empty", "{}", "a=1", R"({"a": 1})");
        add("over a scalar", R"({"a": true})", "a.b=1", R"({"a": {"b": 1}})");
        add("remove a line", "{\n  \"a\": 1,\n  \"b\": 2\n}", "b=null", "{\n  \"a\": 1\n}");
        add("remove duplicates", R"({"a": 1, "b": 2, "a": 3})", "a=null", R"({"b": 2})");
        add("remove nothing", R"({"a": 1})", "b.c=null", R"({"a": 1})");
    }

    void editsTextInPlace() {
        QFETCH(QByteArray, before);
        QFETCH(QByteArray, assignment);
        QFETCH(QByteArray, after);
        const std::vector<std::string> sides = split(assignment.toStdString(), '=');
        QCOMPARE(withConfigValue(before.toStdString(), sides[0], parseJson(sides[1], "value")), after.toStdString());
    }

    void keepsPathsRightWhenAConfigMoves() {
        const std::string text = R"({"data": {"train": "a.txt", "validation": "/b.txt"}})";
        QCOMPARE(moveConfigText(text, "/from", "/from"), text);
        QCOMPARE(moveConfigText(text, "/from", "/to"), R"({"data": {"train": "/from/a.txt", "validation": "/b.txt"}})");
    }

    /// GPT-2's 124,439,808 parameters take 2 + 2 + 12 bytes each, and the traffic is 2, 2, 2 and at most 3 times the
    /// model.
    void predictsZerosFormulas() {
        constexpr double parameters = 124'439'808;
        const std::array memory{16.0, 4 + 12.0 / 8, 2 + 14.0 / 8, 16.0 / 8};
        for (std::size_t stage = 0; stage < 4; ++stage) {
            const Prediction predicted =
                predict(check({"model=null", "model.model_type=gpt2", "train_batch_size=8", "bf16.enabled=true",
                               fmt::format("zero_optimization.stage={}", stage)},
                              8)
                            .config);
            QCOMPARE(predicted.parameters, parameters);
            QCOMPARE(predicted.memory.weights + predicted.memory.gradients + predicted.memory.optimizer,
                     parameters * memory[stage]);
            const double models = static_cast<double>(predicted.bytesPerStep) / (parameters * 2 * 7 / 8);
            QVERIFY(stage < 3 ? models == 2 : models > 2.5 && models < 3);
        }
    }

    void warnsOfSlowSixteenBitProducts() {
        const auto findingsOn = [](const char* key, const char* flags) {
            std::vector<Finding> findings;
            checkCpu(check({key}).config, flags, findings);
            return textOf(findings);
        };
        VERIFY_CONTAINS(findingsOn("bf16.enabled=true", "flags: avx2 f16c"), "this CPU has no bf16 instructions");
        VERIFY_CONTAINS(findingsOn("fp16.enabled=true", "flags: f16c avx512_bf16"), "no fp16 instructions");
        QCOMPARE(findingsOn("bf16.enabled=true", "flags: avx512_bf16"), "");
        QCOMPARE(findingsOn("bf16.enabled=false", "flags: sse2"), "");
    }

    void choosesAndChecksDevices() {
        const DeviceReport one{.gpus = {{"H100", Index{80} << 30}}};
        std::vector<Finding> findings;
        QCOMPARE(chooseDevice(DeviceChoice::Auto, 1, one, findings), DeviceChoice::Cuda);
        QCOMPARE(chooseDevice(DeviceChoice::Auto, 1, {}, findings), DeviceChoice::Cpu);
        checkGpus(check({}, 1, DeviceChoice::Cuda).config, one, findings);
        QCOMPARE(textOf(findings), "");
        QCOMPARE(chooseDevice(DeviceChoice::Auto, 2, one, findings), DeviceChoice::Cpu);
        checkGpus(check({}, 2, DeviceChoice::Cuda).config, one, findings);
        checkGpus(check({"optimizer.params.comm_backend_name=mpi"}, 2, DeviceChoice::Cuda).config, one, findings);
        checkGpus(check({}, 2, DeviceChoice::Cuda).config, {.problem = "libtorch is CPU-only"}, findings);
        for (const char* expected : {"warning gpus_unused", "error too_few_gpus", "warning shared_gpus",
                                     "error no_gpu: device: CUDA cannot be used: libtorch is CPU-only"})
            VERIFY_CONTAINS(textOf(findings), expected);
    }

    void suggestsAStageThatFits() {
        RunPlan plan;
        for (const Index peak : {4000, 3000, 2000, 1000})
            plan.stages.push_back({.zeroStage = static_cast<int>(plan.stages.size()), .memory = {.peak = peak}});
        plan.prediction = plan.stages[0];
        std::vector<Finding> findings;
        checkMemory(plan, 4000, findings);
        QVERIFY(findings.empty());
        checkMemory(plan, 2500, findings);
        VERIFY_CONTAINS(textOf(findings), "ZeRO stage 2 would need");
    }

    void readsHostFiles() {
        const Scratch scratch;
        const auto read = [&](std::string_view text) {
            replaceFile(scratch / "hosts", text);
            std::string found;
            for (const HostSlots& host : readHostfile(scratch / "hosts"))
                found += fmt::format("{}:{} ", host.host, host.ranks);
            return found;
        };
        QCOMPARE(read("\xEF\xBB\xBF# two\r\nnode-1.lab\tslots = 8 # GPUs\r\n\r\nb\r\nb"), "node-1.lab:8 b:2 ");
        QCOMPARE(read("a # first\rb\r"), "a:1 b:1 ");
        VERIFY_CONTAINS(errorOf([&] { read("a\n-oProxyCommand=x slots=1"); }), "hosts:2: expected a line such as");
        VERIFY_CONTAINS(errorOf([&] { read("a slots=0"); }), "hosts:1:");
        VERIFY_CONTAINS(errorOf([&] { read("# none"); }), "names no host");
    }

    void writesABatchScriptThatKeepsTextAsText() {
        const RunFolder run("/runs/it's $HOME\n#SBATCH --x");
        const std::string script = slurmScript({"gpu", 2, 4, "1-12", "lab"}, 8, run);
        for (const char* line :
             {"--nodes=2\n", "--ntasks-per-node=4\n", "--gres=gpu:4\n", "--partition=gpu\n", "--account=lab\n",
              "--time=1-12\n", "--signal=B:USR1@600\n", "--job-name=it_s__HOME__SBATCH_--x\n"})
            VERIFY_CONTAINS(script, line);
        VERIFY_CONTAINS(script, shellQuoted(run.path().string()));
        VERIFY_CONTAINS(errorOf([&] { slurmScript({.partition = "a\nrm x"}, 1, run); }),
                        "no name of a Slurm partition");
        VERIFY_CONTAINS(errorOf([&] { slurmScript({.time = "soon"}, 1, run); }), "is not like");
        VERIFY_CONTAINS(errorOf([&] { slurmScript({.time = "2:00"}, 1, run); }), "120 seconds");
        VERIFY_CONTAINS(errorOf([&] { slurmScript({.nodes = 2}, 3, run); }), "cannot be spread evenly");
    }
};

TEST_CLASS(TestRunConfig)
#include "test_run_config.moc"
