#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/doctor/layers.h"
#include "engine/formats/open.h"
#include "engine/layout/layout_index.h"
#include "tests/fixtures/planting.h"

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

/// The macro declares `finding`, the first with the code, and checks its severity.
#define EXPECT_FINDING(findings, code, level)                                                                          \
    const std::vector<Finding> allFindings = findings;                                                                 \
    const Finding* finding = findingOf(allFindings, code);                                                             \
    QVERIFY2(finding && finding->severity == Severity::level && !finding->advice.empty(), textOf(allFindings).c_str())

namespace {

std::vector<Finding> consult(const fs::path& checkpoint) {
    return ask(DoctorRequest{{refOf(checkpoint)}}).checkpoints.at(0).findings;
}

std::vector<Finding> consult(const Layout& layout) {
    Task task;
    const auto open = [&](const CheckpointRef&) { return std::make_shared<const Layout>(layout); };
    return consultDoctor({{{"/nowhere"}}}, open, task).checkpoints.at(0).findings;
}

std::function<float(float)> becomes(float value) {
    return [value](float) { return value; };
}

std::function<float(float)> times(float factor) {
    return [factor](float value) { return value * factor; };
}

} // namespace

class TestDoctor : public QObject {
    Q_OBJECT

    std::optional<Scratch> m_scratch;
    /// This is a copy of a ZeRO-2 checkpoint of three ranks.
    fs::path m_copy;

private slots:
    void init() { m_copy = m_scratch.emplace().copy(checkpointCase("zero2-bf16-dp3")); }

    void healthyCheckpointsRaiseNoAlarm_data() { addEveryCase(); }
    void healthyCheckpointsRaiseNoAlarm() {
        QFETCH(QString, name);
        const std::vector<Finding> findings = consult(checkpointCase(name.toStdString()));
        // The 1-bit case froze its variance after eight steps, and some of its updates really are 2,500 times the rate.
        const std::string tolerated = name.startsWith("onebit") ? "update_explodes" : "rows_without_gradient";
        for (const Finding& finding : findings)
            QVERIFY2(finding.severity == Severity::Note ||
                         (finding.severity == Severity::Warning && finding.code == tolerated),
                     textOf(findings).c_str());
    }

    void nonFiniteValuesAreLocated() {
        plant(m_copy, "blocks.1.3.weight", "exp_avg", {290, 291}, becomes(NAN));
        plant(m_copy, "blocks.1.3.weight", "exp_avg", {295, 296}, becomes(-INFINITY));
        EXPECT_FINDING(consult(m_copy), "non_finite", Error);
        QCOMPARE(finding->tensors, std::vector<std::string>{"blocks.1.3.weight"});
        QCOMPARE(finding->role, "exp_avg");
        QCOMPARE(*finding->rank, 2);
        QCOMPARE(*finding->elementBegin, 290);
        QCOMPARE(*finding->elementEnd, 296);
        VERIFY_CONTAINS(finding->file, "zero_pp_rank_2");
        VERIFY_CONTAINS(finding->message, "1 NaN and 1 Inf");
        QCOMPARE(&allFindings.front(), finding);
        const Outcome outcome = runShardscope({"doctor", m_copy, "--layers"});
        QCOMPARE(outcome.status, 1);
        for (const char* part : {"UNHEALTHY", "rank 2", "[290, 296)", "update rms"})
            VERIFY_CONTAINS(outcome.output, part);
    }

    void anInfiniteMaskIsNoFault() {
        plant(m_copy, "shift", "weight", {0, 1}, becomes(-INFINITY));
        EXPECT_FINDING(consult(m_copy), "non_finite", Note);
        QCOMPARE(runShardscope({"doctor", m_copy}).status, 0);
    }

    void aFloodOfFindingsIsCondensed() {
        plant(m_copy, "", "exp_avg", {0, 1}, becomes(NAN));
        const std::vector<Finding> findings = consult(m_copy);
        QCOMPARE(std::ranges::count(findings, "non_finite", &Finding::code), 11);
        VERIFY_CONTAINS(findings.at(10).message, "4 more");
        QCOMPARE(findings.at(10).tensors.size(), 4U);
    }

    void negativeVariance() {
        plant(m_copy, "blocks.0.1.bias", "exp_avg_sq", {4, 6}, becomes(-0.25));
        EXPECT_FINDING(consult(m_copy), "negative_variance", Error);
        QCOMPARE(*finding->elementBegin, 4);
        QCOMPARE(*finding->elementEnd, 6);
        QVERIFY(!findingOf(allFindings, "non_finite"));
    }

    void vanishingVariance() {
        plant(m_copy, "embed.weight", "exp_avg_sq", {17, 18}, times(1e-4F));
        EXPECT_FINDING(consult(m_copy), "update_explodes", Error);
        QCOMPARE(*finding->elementBegin, 17);
        VERIFY_CONTAINS(finding->message, "below 7.27");
    }

    void unmaskedZeroVarianceUnderOneBitAdam() {
        const fs::path copy = m_scratch->copy(checkpointCase("onebit-adam-fp16-dp2"), "onebit");
        plant(copy, "", "exp_avg_sq", {0, 1}, becomes(0));
        EXPECT_FINDING(consult(copy), "update_explodes", Error);
    }

    void outlyingLayer() {
        for (const char* tensor : {"blocks.1.1.weight", "blocks.1.3.weight", "blocks.1.1.bias", "blocks.1.3.bias",
                                   "blocks.1.0.weight", "blocks.1.0.bias"})
            plant(m_copy, tensor, "exp_avg_sq", everyElement, times(1e4F));
        EXPECT_FINDING(consult(m_copy), "update_outlier", Warning);
        VERIFY_CONTAINS(finding->message, "layer blocks.1 ");
        plant(m_copy, "blocks.0.1.weight", "exp_avg", everyElement, times(10));
        VERIFY_CONTAINS(textOf(consult(m_copy)), "layer blocks.0 ");
    }

    void idleRowsAcrossChunks() {
        std::vector<float> variance(100 * 3001, 1);
        std::fill(variance.begin() + 10 * 3001 - 5, variance.begin() + 40 * 3001 + 7, 0);
        // This covers no entire row.
        std::fill(variance.begin() + 50 * 3001 + 1, variance.begin() + 51 * 3001 + 3000, 0);
        std::fill(variance.begin() + 99 * 3001, variance.end(), 0);
        MemoryCheckpoint memory(10);
        memory.layout.state.step = 5;
        memory.add("wte", {100, 3001}, role::expAvgSq, variance);
        EXPECT_FINDING(consult(memory.layout), "rows_without_gradient", Warning);
        VERIFY_CONTAINS(finding->message, "31 of the 100 rows");
        VERIFY_CONTAINS(finding->message, "rows 10 to 39");
        QCOMPARE(*finding->rank, 1);
        // Ranks 1 to 3 hold nothing but unused rows, which is no fault of theirs.
        QVERIFY2(!findingOf(allFindings, "moments_zero"), textOf(allFindings).c_str());
    }

    void staleMasters() {
        plant(m_copy, "embed.weight", "master", {5, 6}, times(1.1F));
        EXPECT_FINDING(consult(m_copy), "master_mismatch", Error);
        QCOMPARE(*finding->elementBegin, 5);
        QCOMPARE(*finding->elementEnd, 6);
    }

    void stochasticRoundingIsOnlyAWarning() {
        const std::vector<float> masters = expectedValues("zero2-bf16-dp3", "embed.weight");
        std::size_t at = 0;
        plant(m_copy, "embed.weight", "weight", everyElement,
              [&](float) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(masters[at++]) & 0xFFFF0000); });
        EXPECT_FINDING(consult(m_copy), "master_mismatch", Warning);
    }

    void momentsOfOneTensorAreZero() {
        for (const char* moment : {"exp_avg", "exp_avg_sq"})
            plant(m_copy, "blocks.0.1.weight", moment, everyElement, becomes(0));
        EXPECT_FINDING(consult(m_copy), "moments_zero", Warning);
        QCOMPARE(finding->tensors, std::vector<std::string>{"blocks.0.1.weight"});
    }

    void allMomentsAreZero() {
        for (const char* moment : {"exp_avg", "exp_avg_sq"})
            plant(m_copy, "", moment, everyElement, becomes(0));
        EXPECT_FINDING(consult(m_copy), "moments_zero", Error);
        Layout beforeTraining = openCheckpoint(m_copy);
        beforeTraining.state.step = 0;
        QVERIFY(!findingOf(consult(beforeTraining), "moments_zero"));
    }

    void oneRanksMomentsAreZero() {
        const Layout layout = openCheckpoint(m_copy);
        for (FileId file = 0; file < std::ssize(layout.files); ++file)
            for (const LocatedPiece& located : PiecesByFile(layout).in(file))
                if (layout.files[file].rank == 1 && role::isMoment(located.content->role))
                    plant(m_copy, located.tensor->name, located.content->role, located.piece.range, becomes(0));
        EXPECT_FINDING(consult(m_copy), "moments_zero", Error);
        QCOMPARE(*finding->rank, 1);
    }

    void momentsAreAbsent() {
        Layout layout = openCheckpoint(m_copy);
        for (Tensor& tensor : layout.tensors)
            std::erase_if(tensor.contents, [](const Content& content) { return role::isMoment(content.role); });
        EXPECT_FINDING(consult(layout), "moments_absent", Error);
        QCOMPARE(runShardscope({"merge", m_copy, *m_scratch / "weights.safetensors"}).status, 0);
        QCOMPARE(runShardscope({"doctor", *m_scratch / "weights.safetensors"}).status, 0);
    }

    void replicasDisagree() {
        const fs::path copy = m_scratch->copy(checkpointCase("3d-bf16-tp2-pp2-dp2"), "3d");
        plant(copy, "1.input_layernorm.weight", "exp_avg", {3, 4}, times(0.5), 1);
        EXPECT_FINDING(consult(copy), "replicas_differ", Error);
        QCOMPARE(*finding->elementBegin, 3);
    }

    void theOptimizersStepIsBehind() {
        Layout layout = openCheckpoint(m_copy);
        layout.state.step = 1000;
        EXPECT_FINDING(consult(layout), "steps_disagree", Warning);
        VERIFY_CONTAINS(finding->message, "1,000 updates");
    }

    void identicalExperts() {
        const fs::path copy = m_scratch->copy(checkpointCase("moe-zero2-bf16-dp4-ep2"), "moe");
        const std::string experts = "moe.deepspeed_moe.experts.deepspeed_experts.";
        for (const char* part : {".0.weight", ".0.bias", ".2.weight", ".2.bias"}) {
            const std::vector<float> first = expectedValues("moe-zero2-bf16-dp4-ep2", experts + "0" + part);
            for (const char* role : {"master", "weight"})
                plant(copy, experts + "2" + part, role, everyElement,
                      [&, at = std::size_t{0}](float) mutable { return first[at++]; });
        }
        EXPECT_FINDING(consult(copy), "identical_experts", Error);
        VERIFY_CONTAINS(finding->message, "experts 0, 2 of");
        QCOMPARE(finding->tensors.size(), 2U);
    }

    void collapsedLossScale() {
        Layout layout = openCheckpoint(checkpointCase("zero2-fp16-dp4"));
        layout.state.lossScale = 1;
        EXPECT_FINDING(consult(layout), "loss_scale_collapsed", Error);
        Layout withoutZero = openCheckpoint(checkpointCase("onebit-adam-fp16-dp2"));
        withoutZero.state.lossScale = 2;
        QVERIFY(findingOf(consult(withoutZero), "loss_scale_collapsed"));
    }

    void whatIsLeftOfADamagedCheckpointIsExamined() {
        plant(m_copy, "embed.weight", "exp_avg", {0, 1}, becomes(NAN));
        fs::remove(m_copy / "global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt");
        EXPECT_FINDING(consult(m_copy), "non_finite", Error);
        VERIFY_CONTAINS(allFindings.front().file, "zero_pp_rank_2");
    }

    void aSeriesShowsWhereAndWhenItWentWrong() {
        for (const int step : {20, 100, 300}) {
            const fs::path next = m_scratch->copy(m_copy / "global_step3", fmt::format("series/global_step{}", step));
            restep(next, step);
            for (const char* moment : {"exp_avg", "exp_avg_sq"})
                plant(next, "", moment, everyElement, times(1 + static_cast<float>(step) / 1000));
            if (step >= 100)
                plant(next, "blocks.1.1.weight", "exp_avg_sq", everyElement, times(50));
            if (step == 300)
                plant(next, "embed.weight", "exp_avg", {0, 1}, becomes(NAN));
        }
        const DoctorReply reply = ask(DoctorRequest{{refOf(*m_scratch / "series")}});
        QCOMPARE(reply.checkpoints.size(), 3U);
        QCOMPARE(*reply.lastHealthyStep, 100);
        QCOMPARE(reply.intervals.at(0).layers.at(0).layer, "blocks.1");
        QVERIFY(std::abs(*reply.intervals[0].layers.at(1).expAvgSq - (1.1 / 1.02 - 1)) < 1e-5);
        QVERIFY(findingOf(reply.checkpoints[1].findings, "sudden_change"));
        QCOMPARE(reply.intervals.at(1).layers.at(0).layer, "embed");
        const Outcome reversed =
            runShardscope({"doctor", *m_scratch / "series/global_step300", *m_scratch / "series/global_step20"});
        QCOMPARE(reversed.status, 1);
        VERIFY_CONTAINS(reversed.output, "global_step20 (step 20)\n");
    }

    void everyLayerThatJumpsIsNamedBesideOneWithNan() {
        const fs::path before = m_copy / "global_step3";
        const fs::path after = m_scratch->copy(before, "after");
        restep(after, 4);
        plant(after, "", "exp_avg_sq", everyElement, times(1.01F));
        plant(after, "blocks.0.1.weight", "exp_avg_sq", everyElement, times(50));
        plant(after, "blocks.1.1.weight", "exp_avg_sq", everyElement, times(5000));
        plant(after, "embed.weight", "exp_avg", {0, 1}, becomes(NAN));
        const std::string found = textOf(ask(DoctorRequest{{refOf(before), refOf(after)}}).checkpoints.at(1).findings);
        for (const char* part : {"non_finite", "layer blocks.0 changed", "layer blocks.1 changed"})
            VERIFY_CONTAINS(found, part);
    }

    void theWorstOfAKindIsNeverCondensed() {
        MemoryCheckpoint checkpoint(1);
        const auto addLayers = [&](int count, float update) {
            while (count-- > 0) {
                const std::string name = fmt::format("h.{}.w", checkpoint.layout.tensors.size());
                checkpoint.add(name, {16}, role::expAvg, std::vector<float>(16, update));
                checkpoint.add(name, {16}, role::expAvgSq, std::vector<float>(16, 1));
            }
        };
        addLayers(12, 1e-4F);
        addLayers(30, 0.3F);
        addLayers(12, 2e5F);
        addLayers(1, 1e9F);
        const std::string found = textOf(consult(checkpoint.layout));
        VERIFY_CONTAINS(found, "update_explodes: h.54.w has");
        VERIFY_CONTAINS(found, "the update of layer h.54 has");
    }

    void layersAreNamedByTheirFirstNumber() {
        QCOMPARE(layerOf("model.layers.12.mlp.experts.3.weight"), "model.layers.12");
        QCOMPARE(layerOf("2.mlp.weight"), "2");
        QCOMPARE(layerOf("transformer.wte.weight"), "transformer.wte");
        QCOMPARE(layerOf("gain"), "gain");
    }
};

TEST_CLASS(TestDoctor)
#include "test_doctor.moc"
