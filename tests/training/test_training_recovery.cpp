// These tests check how runs end when they diverge, what they keep, and what they resume from.

#include "tests/training/tiny_run.h"

using namespace shardscope;
using namespace shardscope::testing;

namespace {

/// Two updates have a learning rate of zero, and the third makes the weights about as large as `rate`.
Settings explodingAtStepThree(const char* rate) {
    return {"scheduler.type=WarmupLR", "scheduler.params.warmup_num_steps=2",
            std::string("optimizer.params.lr=") + rate, "save_interval=1", "keep_checkpoints=1"};
}

/// The NaN overwrites the first stored element of one tensor's role.
void plantNan(const fs::path& checkpoint, std::string_view name, std::string_view role) {
    const Layout layout = openCheckpoint(checkpoint);
    const Content& content = *layout.find(name)->find(role);
    content.replicas.front().front().placement.forEachPiece([&](const Piece& piece) {
        const float value = NAN;
        FileHandle::openToWrite(layout.files[piece.address.file].location.localPath())
            .writeAt(layout.byteOffsetOf(piece.address, content.dtype), std::as_bytes(std::span(&value, 1)));
    });
}

Index firstStepOf(const Run& run, const Settings& flags) {
    const Outcome outcome = run.attempt(1, flags + Settings{"--dry-run", "--json"});
    return outcome.status == 0 ? outcome.json()["first_step"].integer() : -1;
}

} // namespace

class TestTrainingRecovery : public QObject {
    Q_OBJECT

private slots:
    void fp16ThatAlwaysOverflowsStopsAndSaysWhy() {
        const Outcome overflow =
            Run({"fp16.enabled=true", "fp16.initial_scale_power=3", "model.initializer_range=3e4"}).attempt(2);
        QCOMPARE(overflow.status, 1);
        VERIFY_CONTAINS(overflow.errors, "The forward pass itself overflows");
    }

    void aRunThatDivergesFailsAndKeepsItsLastGoodCheckpoint_data() {
        QTest::addColumn<Settings>("settings");
        QTest::addColumn<QByteArray>("symptom");
        QTest::addColumn<int>("asideStep");
        const Settings huge = explodingAtStepThree("1e30");
        const auto add = [](const char* name, const Settings& settings, const char* symptom, int asideStep) {
            QTest::newRow(name) << settings << QByteArray(symptom) << asideStep;
        };
        add("in the last update", huge + Settings{"steps=3"}, "the validation loss after step 3 is not finite", 3);
        add("on the way, at stage 3", huge + stage(3), "the gradients of step 4 are not finite", 3);
        add("to infinity", explodingAtStepThree("1e39") + Settings{"steps=3"}, "step 3 was not saved", 0);
        add("in bf16, which skips", huge + Settings{"bf16.enabled=true", "steps=99", "data.validation_interval=0"},
            "the gradients of steps 4 to 35 are not finite", 34);
        add("in bf16 without the check", huge + Settings{"bf16.enabled=true", "bf16.check_grad_overflow=false"},
            "the gradients of step 4 are not finite", 3);
        add("after the freeze", huge + Settings{"optimizer.type=OneBitAdam", "optimizer.params.freeze_step=3"},
            "with a higher freeze_step", 3);
    }

    void aRunThatDivergesFailsAndKeepsItsLastGoodCheckpoint() {
        QFETCH(Settings, settings);
        QFETCH(QByteArray, symptom);
        QFETCH(int, asideStep);
        const Run run(settings);
        const Outcome outcome = run.attempt(2);
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "training diverged");
        VERIFY_CONTAINS(outcome.errors, symptom.toStdString());
        VERIFY_CONTAINS(run.saved(), "global_step2 latest");
        QCOMPARE(runShardscope({"latest", run.folder().path(), "--json"}).json()["step"].integer(), 2);
        QCOMPARE(firstStepOf(run, {"--resume"}), 2);
        const fs::path aside = run.folder().attemptFolder(1) / "diverged";
        QCOMPARE(fs::exists(aside) ? *openCheckpoint(listCheckpoints(aside).at(0)).state.step : 0, asideStep);
    }

    void resumingTakesTheNewestSoundCheckpoint() {
        const Run run(stage(2) + Settings{"save_interval=2"});
        run.train(2, {"--until", "8"});
        const fs::path saves = run.folder().checkpoints();
        replaceFile(saves / "latest", "global_step2");
        const Run other({});
        const auto firstSteps = [&] {
            return std::vector{firstStepOf(run, {"--resume"}), firstStepOf(other, {"--resume", saves}),
                               firstStepOf(other, {"--resume", run.folder().path()})};
        };
        QCOMPARE(firstSteps(), std::vector<Index>(3, 8));
        plantNan(run.checkpoint(8), "transformer.ln_f.weight", role::master);
        plantNan(run.checkpoint(6), "transformer.wte.weight", role::expAvgSq);
        QCOMPARE(firstSteps(), std::vector<Index>(3, 4));
        VERIFY_CONTAINS(other.attempt(1, {"--resume", run.checkpoint(8)}).errors, "has diverged");

        // The run dies before it saves, so it still goes on from the checkpoint that it was given.
        QCOMPARE(other.attempt(1, {"--resume", saves, "--set", "optimizer.params.lr=1e30"}).status, 1);
        QCOMPARE(firstStepOf(other, {"--resume"}), 4);
    }

    void anotherArchitectureIsNotResumed_data() {
        QTest::addColumn<Settings>("model");
        QTest::addColumn<Settings>("refused");
        QTest::addColumn<Settings>("accepted");
        QTest::newRow("GPT-2 with experts")
            << stage(2) + Settings{"moe.num_experts=2"}
            << Settings{"model.n_head=6", "model.activation_function=relu", "model.layer_norm_epsilon=0.1",
                        "model.tie_word_embeddings=false", "moe.top_k=2"}
            << Settings{"model.resid_pdrop=0.1", "model.activation_function=gelu_pytorch_tanh", "model.n_inner=72"};
        QTest::newRow("Llama") << Settings{R"(model={"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16,
                                    "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 131})",
                                           "optimizer.param_groups=[]"}
                               << Settings{"model.num_attention_heads=4",
                                           "model.rope_theta=500",
                                           "model.hidden_act=gelu",
                                           "model.rms_norm_eps=0.1",
                                           "model.tie_word_embeddings=true",
                                           R"(model.rope_scaling={"rope_type": "llama3", "factor": 2,
                                              "low_freq_factor": 1, "high_freq_factor": 4})"}
                               << Settings{"model.max_position_embeddings=99",
                                           "model.rope_parameters.rope_theta=10000"};
    }

    void anotherArchitectureIsNotResumed() {
        QFETCH(Settings, model);
        QFETCH(Settings, refused);
        QFETCH(Settings, accepted);
        const Run run(model);
        run.train(1, {"--until", "2"});
        const Run other(model);
        const Scratch scratch;
        QCOMPARE(
            runShardscope({"reshape", run.checkpoint(2), scratch / "reshaped", "--dp", "2", "--allow-loss"}).status, 0);
        for (const std::string& change : refused) {
            VERIFY_CONTAINS(run.attempt(1, {"--resume", "--set", change}).errors, "is of another model");
            VERIFY_CONTAINS(other.attempt(1, {"--resume", scratch / "reshaped", "--set", change}).errors,
                            "is of another model");
        }
        for (const std::string& change : accepted)
            QCOMPARE(firstStepOf(run, {"--resume", "--set", change}), 2);
    }
};

TEST_CLASS(TestTrainingRecovery)
#include "test_training_recovery.moc"
