#include "kernels/sums.h"
#include "tests/fixtures/testing.h"

#include <hwy/targets.h>

#include <random>

using namespace shardscope;

namespace {

std::vector<float> normalValues(std::size_t count) {
    std::mt19937 generator(count);
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(generator); });
    return values;
}

} // namespace

class TestSums : public QObject {
    Q_OBJECT
private slots:
    void cleanup() { hwy::SetSupportedTargetsForTest(0); }

    void everyInstructionSetAddsAsTheScalarLoopDoes() {
        for (const auto target : hwy::SupportedAndGeneratedTargets()) {
            hwy::SetSupportedTargetsForTest(target);
            for (const std::size_t count : {0, 1, 7, 64, 133}) {
                const std::vector<float> in = normalValues(count + 1);
                std::vector<double> sums(count, 0.25);
                std::vector<float> out(count);
                kernels::addScaled(std::span(in).subspan(1), 0.3, sums.data());
                kernels::roundScaled(sums, 1 / 3.0, out.data());
                for (std::size_t i = 0; i < count; ++i) {
                    const volatile double term = in[i + 1] * 0.3;
                    QVERIFY(out[i] == static_cast<float>((0.25 + term) * (1 / 3.0)));
                }
            }
        }
    }

    void everyInstructionSetGivesTheSameProduct() {
        constexpr kernels::ProductSize size{3, 5, 141};
        constexpr std::size_t stride = 150;
        const std::vector<float> left = normalValues(size.rows * size.inner);
        const std::vector<float> right = normalValues(size.inner * size.columns);
        std::vector<float> expected = normalValues(size.rows * stride);
        for (std::size_t at = 0; at < size.rows * size.columns; ++at) {
            const std::size_t row = at / size.columns, column = at % size.columns;
            float sum = 0;
            for (std::size_t k = 0; k < size.inner; ++k) {
                const volatile float term = left[row * size.inner + k] * right[k * size.columns + column];
                sum += term;
            }
            expected[row * stride + column] += 2 * sum;
        }
        for (const auto target : hwy::SupportedAndGeneratedTargets()) {
            hwy::SetSupportedTargetsForTest(target);
            std::vector<float> out = normalValues(size.rows * stride);
            kernels::addProduct(left.data(), right.data(), size, 2, out.data(), stride);
            QVERIFY(out == expected);
        }
    }
};

TEST_CLASS(TestSums)
#include "test_sums.moc"
