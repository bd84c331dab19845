// These tests train tiny models through `shardscope train`. tests/interop/test_training.py compares with PyTorch.

#include "engine/runs/folder/rank_reporter.h"
#include "tests/training/tiny_run.h"

#include <csignal>
#include <future>
#include <numeric>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

const Settings oneBitAdam{"optimizer.type=OneBitAdam", "optimizer.params.freeze_step=5"};
const Settings experts{"moe.num_experts=4", "moe.top_k=2", "moe.max_group_size=3000", "zero_optimization.stage=2"};
const Settings dropout{"model.resid_pdrop=0.1", "model.attn_pdrop=0.1"};

bool near(double got, double wanted, double share) {
    return std::abs(got - wanted) <= share * wanted;
}

} // namespace

class TestTrainingRuns : public QObject {
    Q_OBJECT

    const Run m_single{{}};

private slots:
    void initTestCase() { m_single.train(1); }

    void ranksAndStagesChangeOnlyRoundingMemoryAndTraffic_data() {
        QTest::addColumn<int>("zeroStage");
        for (const int number : {0, 1, 2, 3})
            QTest::addRow("stage %d", number) << number;
    }

    void ranksAndStagesChangeOnlyRoundingMemoryAndTraffic() {
        QFETCH(int, zeroStage);
        const Run run(stage(zeroStage));
        run.train(3);
        QVERIFY(distance(run.losses(), m_single.losses()) < 1e-5);
        QVERIFY(distance(run.end(), m_single.end()) < 1e-4);

        const double whole = 4.0 * static_cast<double>(run.parameters());
        const auto share = [&](int from) { return zeroStage >= from ? whole / 3 : whole; };
        const MemoryEvent memory = run.events<MemoryEvent>(1).back();
        QVERIFY(near(memory.optimizer, 2 * share(1), 0.01));
        QVERIFY(near(memory.gradients, share(2), 0.01));
        QVERIFY(near(memory.weights, share(3), 0.01));
        // This counts passes around the ring in a step of two micro-batches. Stage 3 gathers most blocks twice for
        // each.
        const double passes = static_cast<double>(run.events<StepEvent>(1).back().bytesSent) / 12 / (whole * 2 / 3);
        QVERIFY2(zeroStage == 3 ? passes > 3 && passes < 6 : near(passes, zeroStage == 2 ? 3 : 2, 0.01),
                 std::to_string(passes).c_str());
    }

    void resumingChangesNoBit_data() {
        QTest::addColumn<Settings>("settings");
        QTest::newRow("ZeRO-3, bf16, dropout, recomputed")
            << stage(3) + dropout + Settings{"bf16.enabled=true", "activation_checkpointing=true"};
        QTest::newRow("ZeRO-2, fp16 that overflows")
            << stage(2) + Settings{"fp16.enabled=true", "fp16.initial_scale_power=19", "fp16.loss_scale_window=2"};
        QTest::newRow("experts, fp32 gradients")
            << experts + Settings{"moe.ep_size=2", "bf16.enabled=true", "data_types.grad_accum_dtype=fp32"};
        QTest::newRow("1-bit Adam, ZeRO-1, bf16") << oneBitAdam + stage(1) + Settings{"bf16.enabled=true"};
        QTest::newRow("1-bit LAMB, bf16") << oneBitAdam + Settings{"optimizer.type=OneBitLamb", "bf16.enabled=true"};
        QTest::newRow("0/1 Adam between synchronisations, bf16")
            << Settings{"optimizer.type=ZeroOneAdam", "optimizer.params.var_freeze_step=5", "bf16.enabled=true",
                        "optimizer.params.var_update_scaler=3", "optimizer.params.local_step_scaler=1"};
    }

    void resumingChangesNoBit() {
        QFETCH(Settings, settings);
        const Run unbroken(settings + Settings{"save_interval=4"});
        const Run broken(settings);
        unbroken.train(2);
        broken.train(2, {"--until", "8"}).train(2, {"--resume"});
        QCOMPARE(distance(broken.losses(), unbroken.losses()), 0.0);
        // The unbroken run went on training while it wrote step 8.
        QCOMPARE(distance(savedValues(broken.checkpoint(8)), savedValues(unbroken.checkpoint(8))), 0.0);
        QCOMPARE(distance(broken.end(), unbroken.end()), 0.0);
        for (const int rank : {0, 1}) {
            const StepEvent got = broken.events<StepEvent>(rank).back();
            const StepEvent wanted = unbroken.events<StepEvent>(rank).back();
            QCOMPARE(got.bytesSent, wanted.bytesSent);
            QCOMPARE(got.lossScale, wanted.lossScale);
        }
        const std::vector<StepEvent> steps = unbroken.events<StepEvent>();
        QCOMPARE(steps.front().skipped, steps.front().lossScale.has_value());
        QVERIFY(steps.back().loss < steps.front().loss);
    }

    void theUpdateWaitsForASavesCopy() {
        // The model has many weights and hardly any work on them, so that the passes are quicker than the copy.
        const Settings idle{"model.n_positions=200000", "model.n_layer=1",
                            "bf16.enabled=true",        "steps=5",
                            "train_batch_size=1",       "gradient_accumulation_steps=1"};
        const Run going(idle + Settings{"save_interval=4"});
        const Run stopped(idle);
        QCOMPARE(distance(savedValues(going.train(1).checkpoint(4)), stopped.train(1, {"--until", "4"}).end()), 0.0);
        const CheckpointEvent save = going.events<CheckpointEvent>().front();
        QVERIFY(save.pauseSeconds > 0 && save.pauseSeconds < save.seconds);
    }

    /// One rank also steps its 1.8M weights in two blocks, and each of three ranks at stage 2 in one.
    void sumsThatTakeSeveralMessagesAreWhole() {
        const Settings wide{"model.n_embd=384", "model.n_layer=1", "steps=3", "optimizer.params.eps=1e-3",
                            "zero_optimization.reduce_bucket_size=1e6"};
        const SavedValues alone = Run(wide).train(1).end();
        for (const int number : {0, 2})
            QVERIFY(distance(Run(wide + stage(number)).train(3).end(), alone) < 1e-4);
    }

    void resumingReshardsOnLoad() {
        const Run run({});
        run.train(3, {"--set", stage(3)[0], "--until", "4"})
            .train(2, {"--set", stage(0)[0], "--until", "8", "--resume"})
            .train(3, {"--set", stage(2)[0], "--resume"});
        QVERIFY(distance(run.losses(), m_single.losses()) < 1e-5);
        QVERIFY(distance(run.end(), m_single.end()) < 1e-4);
    }

    void recomputingRepeatsDropoutAndRouting() {
        const Settings model = experts + dropout + Settings{"moe.ep_size=2"};
        const Run kept(model);
        const Run recomputed(model + Settings{"activation_checkpointing=true"});
        QVERIFY(distance(kept.train(2).end(), recomputed.train(2).end()) < 1e-5);
        QCOMPARE(recomputed.events<ExpertEvent>().back().tokens, kept.events<ExpertEvent>().back().tokens);
        const auto forwardPeak = [](const Run& run) { return run.events<MemoryEvent>().back().phases.front().bytes; };
        QVERIFY(forwardPeak(recomputed) < forwardPeak(kept));
    }

    void expertParallelismChangesOnlyRounding() {
        const Run whole(experts + Settings{"train_batch_size=8"});
        const Run spread(experts + Settings{"train_batch_size=8", "moe.step_by_group=false"});
        whole.train(4);
        spread.train(4, {"--set", "moe.ep_size=2", "--until", "6"}).train(4, {"--set", "moe.ep_size=4", "--resume"});
        QVERIFY(distance(spread.losses(), whole.losses()) < 1e-5);
        QVERIFY(distance(spread.end(), whole.end()) < 1e-4);
        const std::vector<Index> load = spread.events<ExpertEvent>().back().tokens.at(1);
        QCOMPARE(std::accumulate(load.begin(), load.end(), Index{0}), 8 * 8 * 2);
    }

    void expertsWithoutZeroAreRefusedBeforeLaunch() {
        const Outcome outcome = Run({"moe.num_experts=4"}).attempt(2);
        QCOMPARE(outcome.status, 2);
        VERIFY_CONTAINS(outcome.errors, "Use stage 1 or 2");
    }

    void expertsWithoutTokensHangNobody() {
        const Run run({"moe.num_experts=16", "moe.ep_size=2", "zero_optimization.stage=2", "data.sequence_length=1",
                       "train_batch_size=4"});
        QVERIFY(std::isfinite(run.train(2).events<ValidationEvent>().back().loss));
        QVERIFY(std::ranges::count(run.events<ExpertEvent>().back().tokens.front(), 0) >= 12);
    }

    void oneBitAdamMasksCompressesAndReports() {
        const Run run(oneBitAdam + Settings{R"(optimizer.exp_avg_mask=[{"params": "*wte.weight", "rows": [0, 2]}])"});
        run.train(2);
        const FreezeEvent freeze = run.events<FreezeEvent>().at(0);
        const std::vector<std::string> names = run.events<StartEvent>().front().tensors;
        const auto masked = [&](const char* name) {
            return freeze.masked.at(std::ranges::find(names, name) - names.begin());
        };
        QCOMPARE(freeze.step, 4);
        QVERIFY(masked("transformer.wte.weight") >= 2 * 18);
        QCOMPARE(masked("transformer.wpe.weight"), 4 * 18);        // These positions lie past the sequence.
        QVERIFY(masked("transformer.h.0.attn.c_attn.bias") >= 18); // The keys' bias has no gradient.

        const std::vector<StepEvent> steps = run.events<StepEvent>();
        QVERIFY(!steps[3].compressed && steps[4].compressed);
        QVERIFY(steps[0].bytesSent > 20 * (steps[11].bytesSent - steps[10].bytesSent));
        // Signs alone keep a cosine of 0.8 with Gaussian values, and they are taken twice. Later, old errors lower it.
        const CompressionEvent compression = run.events<CompressionEvent>(1).front();
        QVERIFY(compression.cosine > 0.5 && compression.cosine < 0.8);
        QVERIFY(compression.workerError[0] > 0 && compression.serverError[0] > 0 && compression.norm[0] > 0);
        const std::vector<float> momentum = run.end().at("exp_avg:transformer.wpe.weight");
        QCOMPARE(std::ranges::count(momentum, 0.0F), 4 * 18);
    }

    void groupsThatNeverFreezeKeepWarmingUp() {
        const Run frozen(oneBitAdam + stage(1) +
                         Settings{R"(optimizer.param_groups=[{"params": "*", "non_freeze": true}])"});
        const Run warm(oneBitAdam + Settings{"optimizer.params.freeze_step=100", "optimizer.param_groups=[]"});
        QVERIFY(distance(frozen.train(2).end(), warm.train(2).end()) < 1e-4);
    }

    void thePaddingTokensEmbeddingStaysZero() {
        const Run run({R"(model={"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16, "vocab_size": 131,
                                 "intermediate_size": 8, "num_attention_heads": 2, "pad_token_id": 32})",
                       "optimizer.param_groups=[]", "steps=4"});
        const std::vector<float> embedding = run.train(1).end().at("model.embed_tokens.weight");
        QCOMPARE(std::ranges::count(std::span(embedding).subspan(32 * 16, 16), 0.0F), 16);
        QCOMPARE(std::ranges::count(embedding, 0.0F), 16);
    }

    void retentionKeepsTheNewest() {
        const Run run({"save_interval=1", "keep_checkpoints=2", "zero_optimization.stage=1"});
        QCOMPARE(run.train(2).saved(), "global_step11 global_step12 latest");
        QCOMPARE(run.events<CheckpointEvent>().size(), 12U);
    }

    void aSignalToOneRankSavesAndStopsAll() {
        const Run run({"steps=100000", "zero_optimization.stage=2"});
        auto outcome = std::async(std::launch::async, [&] { return run.attempt(2); });
        QTRY_VERIFY_WITH_TIMEOUT(!run.events<StepEvent>(1).empty(), 120'000);
        ::kill(static_cast<pid_t>(readHeartbeat(run.folder().heartbeatFile(1, 1))->process.pid), SIGTERM);
        QCOMPARE(outcome.get().status, 0);
        const EndEvent end = run.events<EndEvent>().at(0);
        QCOMPARE(end.state, RunState::Stopped);
        QCOMPARE(openCheckpoint(run.folder().checkpoints()).state.step, end.step);
    }

    void aShardOfAnotherRunIsNotResumed() {
        const Run run(stage(2) + Settings{"save_interval=1"});
        const Run other(stage(2) + Settings{"seed=1"});
        run.train(2, {"--until", "2"});
        other.train(2, {"--until", "2"});
        const std::string shard = "zero_pp_rank_1_mp_rank_00_optim_states.pt";
        replaceFile(run.checkpoint(2) / shard, readFile(other.checkpoint(2) / shard));
        const Outcome outcome = run.attempt(2, {"--resume", "--dry-run"});
        VERIFY_CONTAINS(outcome.output + outcome.errors, "passing over step 2");
        VERIFY_CONTAINS(outcome.output + outcome.errors, shard + " do not round to the weights");
    }

    void zeroOneAdamsLocalMastersAreALoss() {
        // The ranks synchronise at step 7, and then not before step 11.
        const Run run({"optimizer.type=ZeroOneAdam", "optimizer.params.var_freeze_step=5", "save_interval=1",
                       "optimizer.params.local_step_scaler=1"});
        run.train(2, {"--until", "8"});
        const Scratch scratch;
        QCOMPARE(runShardscope({"merge", run.checkpoint(7), scratch / "equal.safetensors"}).status, 0);
        for (const char* command : {"merge", "reshape"}) {
            const Settings words{command, run.checkpoint(8), scratch / command};
            VERIFY_CONTAINS(runShardscope(words).errors, "between two synchronisations");
            QCOMPARE(runShardscope(words + Settings{"--allow-loss"}).status, 0);
        }
    }

    void damagedStateIsNotResumed() {
        const Run run(oneBitAdam);
        run.train(2, {"--until", "8"});
        const fs::path side = run.checkpoint(8) / "shardscope_rank_1.safetensors";
        std::string bytes = readFile(side);
        bytes.back() ^= 1;
        replaceFile(side, bytes);
        const Outcome outcome = run.attempt(2, {"--resume"});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.output + outcome.errors, "shardscope_rank_1.safetensors is damaged");
    }
};

TEST_CLASS(TestTrainingRuns)
#include "test_training_runs.moc"
