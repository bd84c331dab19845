#include "engine/containers/safetensors_file.h"
#include "engine/runs/launch/preflight.h"
#include "kernels/exponents.h"
#include "tests/fixtures/planting.h"

#include <hwy/targets.h>

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::string_literals;

namespace {

bool passesDeepCheck(const fs::path& path) {
    return ask(VerifyRequest{refOf(path), true}).whole;
}

} // namespace

class TestNonFinite : public QObject {
    Q_OBJECT

private slots:
    void everyInstructionSetFindsOneValueAnywhere() {
        for (const auto target : hwy::SupportedAndGeneratedTargets()) {
            hwy::SetSupportedTargetsForTest(target);
            // The input is the largest finite bfloat16 of either sign, from a misaligned start and to a ragged end.
            std::vector<std::uint16_t> values(300, 0x7F7F);
            std::fill_n(values.begin(), 150, 0xFF7F);
            const auto finds = [&] {
                return kernels::anyFullExponent(std::as_bytes(std::span(values).subspan(1)), 0x7F80'7F80'7F80'7F80);
            };
            QVERIFY2(!finds(), hwy::TargetName(target));
            for (std::size_t at = 1; at < values.size(); ++at) {
                const std::uint16_t kept = std::exchange(values[at], at % 2 == 0 ? 0x7F80 : 0xFFC1);
                QVERIFY2(finds(), hwy::TargetName(target));
                values[at] = kept;
            }
        }
        hwy::SetSupportedTargetsForTest(0);
    }

    void oneValueIsFoundInEveryType() {
        const Scratch scratch;
        struct Case {
            DType dtype;
            std::string largest;
            std::string broken;
        };
        for (const auto& [dtype, largest, broken] :
             std::vector<Case>{{DType::F64, "\xFF\xFF\xFF\xFF\xFF\xFF\xEF\x7F", "\0\0\0\0\0\0\xF0\x7F"s},
                               {DType::F32, "\xFF\xFF\x7F\x7F", "\0\0\x80\xFF"s},
                               {DType::BF16, "\x7F\x7F", "\xC0\x7F"},
                               {DType::F16, "\xFF\x7B", "\0\x7C"s},
                               {DType::F8E5M2, "\x7B", "\x7C"},
                               {DType::F8E4M3, "\x7E", "\xFF"},
                               {DType::F8E8M0, "\xFE", "\xFF"}}) {
            constexpr Index count = 150'001;
            std::string file = safetensorsHeader({{"w", dtype, {count}}}, {});
            for (Index at = 0; at < count - 1; ++at)
                file += largest;
            replaceFile(scratch / "w.safetensors", file + largest);
            QVERIFY2(passesDeepCheck(scratch / "w.safetensors"), nameOf(dtype).data());
            replaceFile(scratch / "w.safetensors", file + broken);
            const VerifyReply reply = ask(VerifyRequest{refOf(scratch / "w.safetensors"), true});
            QVERIFY2(!reply.whole, nameOf(dtype).data());
            QCOMPARE(reply.findings.at(0).code, "non_finite");
            QCOMPARE(*reply.findings.at(0).elementBegin, count - 1);
        }
    }

    void oneValueIsFoundInEveryFormat_data() { addEveryCase(); }
    void oneValueIsFoundInEveryFormat() {
        QFETCH(QString, name);
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase(name.toStdString()));
        const StatisticsReply moments = ask(StatisticsRequest{refOf(copy), {}, {"exp_avg_sq"}});
        const QuantityStatistics& last = moments.tensors.back();
        plant(copy, last.tensor, "exp_avg_sq", {last.summary.count - 1, last.summary.count},
              [](float) { return INFINITY; });
        const VerifyReply reply = ask(VerifyRequest{refOf(copy), true});
        const Finding* finding = findingOf(reply.findings, "non_finite");
        QVERIFY2(finding && finding->severity == Severity::Error, textOf(reply.findings).c_str());
        QCOMPARE(finding->tensors.at(0), last.tensor);
    }

    void masksMayBeInfinite() {
        const Scratch scratch;
        const auto passes = [&](const std::string& name, const std::vector<float>& values) {
            const fs::path file = writeTensor(scratch / "model.safetensors", name, {2, 2}, values);
            const bool whole = passesDeepCheck(file);
            if (ask(DoctorRequest{{refOf(file)}}).healthy != whole)
                fail("doctor and verify disagree about {}", name);
            return whole && ask(VerifyRequest{refOf(file)}).whole;
        };
        QVERIFY(passes("h.0.attn.causal_mask", {1, -INFINITY, 1, 1}));
        QVERIFY(passes("h.0.attn.bias", {1, -INFINITY, 1, 1}));
        QVERIFY(passes("decoder.future", {0, -INFINITY, 0, 0}));
        QVERIFY(passes("observer.min_val", {INFINITY, INFINITY, INFINITY, INFINITY}));
        QVERIFY(!passes("h.0.attn.causal_mask", {0, NAN, 0, 0}));
        QVERIFY(!passes("h.0.attn.c_attn.bias", {1, -INFINITY, 1, 1}));
        QVERIFY(!passes("mask_decoder.fc.weight", {1, INFINITY, 1, 1}));
        QVERIFY(!passes("mask_token", {1, INFINITY, 1, 1}));
    }

    void latestAndVerifyPassOverNan() {
        const Scratch scratch;
        std::vector<float> values(1000, 1);
        writeTensor(scratch / "step-1/model.safetensors", "w", {1000}, values);
        values.back() = NAN;
        writeTensor(scratch / "step-2/model.safetensors", "w", {1000}, values);
        writeTensor(scratch / "step-3/model.safetensors", "w", {1000}, std::vector<float>(1000, NAN));
        const LatestReply deep = ask(LatestRequest{.folder = scratch.path(), .deep = true, .all = true});
        QCOMPARE(deep.path, (scratch / "step-1").string());
        for (const CheckpointVerdict& verdict : deep.checkpoints)
            QCOMPARE(verdict.whole, passesDeepCheck(verdict.path));
        QVERIFY(deep.checkpoints.back().deep);

        // A sample finds what is full of NaN, and does not claim more.
        const LatestReply sampled = ask(LatestRequest{scratch.path()});
        QCOMPARE(sampled.path, (scratch / "step-2").string());
        VERIFY_CONTAINS(sampled.checkpoints.front().reason, "NaN");
        QVERIFY(!sampled.checkpoints.back().deep);
    }

    void aJobDoesNotResumeFromNan() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase("zero3-bf16-dp3"));
        plant(copy, "", "master", everyElement, [](float) { return NAN; });
        const VerifyReply reply = ask(VerifyRequest{.checkpoint = refOf(copy), .dp = 3});
        QCOMPARE(reply.resume->verdict, Resumption::Impossible);
        std::vector<Finding> findings;
        VERIFY_CONTAINS(errorOf([&] { findResumePoint(RunFolder(scratch / "run"), copy, {}, findings); }),
                        "has diverged");
    }
};

TEST_CLASS(TestNonFinite)
#include "test_non_finite.moc"
