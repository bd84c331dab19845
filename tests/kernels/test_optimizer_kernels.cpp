#include "tests/fixtures/testing.h"
#include "tests/kernels/pass_cases.h"

#include <hwy/targets.h>

#include <cmath>
#include <cstring>

using namespace shardscope;
using namespace shardscope::kernels;

class TestOptimizerKernels : public QObject {
    Q_OBJECT

private slots:
    void cleanup() { hwy::SetSupportedTargetsForTest(0); }

    void everyTargetMatchesTheScalarReference_data() {
        QTest::addColumn<qint64>("target");
        for (const std::int64_t target : hwy::SupportedAndGeneratedTargets())
            QTest::newRow(hwy::TargetName(target)) << qint64{target};
    }

    void everyTargetMatchesTheScalarReference() {
        QFETCH(qint64, target);
        hwy::SetSupportedTargetsForTest(target);
        for (const auto& test : testing::passCases({0, 1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 100, 1031})) {
            const auto runner = [](auto& block, const auto& passOn) { runVectorized(passOn(block.data())); };
            QCOMPARE(testing::differenceFromScalar(test, runner), std::string());
        }
    }

    void theComparisonNoticesAMissingPass() {
        VERIFY_CONTAINS(testing::differenceFromScalar({.count = 9}, [](auto&, const auto&) {}), "a sum is");
    }

    void signsArePackedHighestBitFirstAndZerosCountAsPositive() {
        std::vector<float> error = {3, -3, 0.0F, -0.0F, -3, -3, -3, 3, 3};
        const double squares = 36;
        double left = 0;
        std::vector<std::uint8_t> message(messageBytes(9));
        runVectorized(Compress{9, error.data(), &squares, 9, message.data(), &left});
        float scale = 0;
        std::memcpy(&scale, message.data(), sizeof scale);
        QCOMPARE(scale, 2.0F);
        QCOMPARE(message[4], 0b10110001);
        QCOMPARE(message[5], 0b10000000);
        QCOMPARE(error, (std::vector<float>{1, -1, -2, -2, -1, -1, -1, 1, 1}));
        QCOMPARE(left, 15.0);
    }

    void longSumsKeepTheirPrecision() {
        std::vector<float> values(1 << 23, 0.1F);
        double sum = 0;
        runVectorized(SumSquares{std::ssize(values), {values.data()}, &sum});
        QVERIFY(std::abs(sum / (0.01 * static_cast<double>(values.size())) - 1) < 1e-6);
    }
};

TEST_CLASS(TestOptimizerKernels)
#include "test_optimizer_kernels.moc"
