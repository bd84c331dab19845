#include "tests/kernels/pass_cases.h"

#include "kernels/float16.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace shardscope::testing {
namespace {

using namespace kernels;

enum Buffer { Master, ExpAvg, ExpAvgSq, Error, Gradient, Weights, Mask, Messages, Buffers };
constexpr int ranks = 3;
/// The block starts with two sums, then the sum of squares that Compress reads, then Update's coefficient.
constexpr std::size_t headBytes = 64;

struct Block {
    const PassCase& test;
    std::byte* base;

    std::size_t stride() const { return static_cast<std::size_t>(test.count + 64) / 16 * 64; }
    std::size_t bytes() const { return headBytes + Buffers * stride(); }
    double* sums() const { return reinterpret_cast<double*>(base); }
    float* coefficient() const { return reinterpret_cast<float*>(sums() + 3); }

    template <class T>
    T* at(Buffer buffer) const {
        // Odd buffers are shifted once more, so that two buffers of a pass are aligned differently.
        return reinterpret_cast<T*>(base + headBytes + buffer * stride()) + test.misalignment * (1 + buffer % 2);
    }

    Numbers numbers(Buffer buffer) const {
        return {test.type == FloatType::F32 ? static_cast<void*>(at<float>(buffer)) : at<std::uint16_t>(buffer),
                test.type};
    }

    std::uint8_t* messages() const { return reinterpret_cast<std::uint8_t*>(at<float>(Messages)); }
    State state() const { return {at<float>(Master), at<float>(ExpAvg), at<float>(ExpAvgSq), numbers(Weights)}; }
};

void fill(const Block& block) {
    std::minstd_rand random(static_cast<unsigned>(block.test.count + 1));
    std::uniform_real_distribution<float> uniform(-2, 2);
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const float unusual[] = {0.0F, -0.0F, 1e-41F, infinity, -infinity, std::nanf("")};
    const auto next = [&] {
        return random() % 8 == 0 ? unusual[random() % (block.test.nonFinite ? 6 : 3)] : uniform(random);
    };
    for (std::int64_t i = 0; i < block.test.count; ++i) {
        for (Buffer buffer : {Master, ExpAvg, Error})
            block.at<float>(buffer)[i] = next();
        block.at<float>(ExpAvgSq)[i] = std::abs(uniform(random));
        block.at<std::uint8_t>(Mask)[i] = random() % 4 != 0 ? 1 : 0;
        if (block.test.type == FloatType::F32)
            block.at<float>(Gradient)[i] = next();
        else
            block.at<std::uint16_t>(Gradient)[i] =
                block.test.type == FloatType::F16 ? toFloat16(next()) : toBfloat16(next());
    }
    const std::int64_t pitch = messageBytes(block.test.count);
    for (int rank = 0; rank < ranks && pitch > 0; ++rank) {
        std::uint8_t* message = block.messages() + rank * pitch;
        std::memset(message, 0, static_cast<std::size_t>(pitch));
        *reinterpret_cast<float*>(message) = 0.3F + static_cast<float>(rank);
        for (std::int64_t byte = 0; byte < (block.test.count + 7) / 8; ++byte)
            message[scaleBytes + byte] = static_cast<std::uint8_t>(random());
    }
    block.sums()[0] = 1.5;
    block.sums()[1] = 2.5;
    block.sums()[2] = 0.7 * static_cast<double>(block.test.count);
    *block.coefficient() = 0.6F;
}

std::vector<Pass> passesOn(const Block& block) {
    const std::int64_t count = block.test.count;
    const Rates rates{0.9F, 0.1F, 0.99F, 0.01F, 1e-8F, 0.02F};
    const Numbers gradient = block.numbers(Gradient);
    const std::uint8_t* mask = block.at<std::uint8_t>(Mask);
    float* error = block.at<float>(Error);
    return {SumSquares{count, gradient, block.sums()},
            AdamStep{count, gradient, 0.25F, block.state(), rates, 0.999F, 0.01F, 0.4F},
            AdamStep{count, gradient, 0.25F, block.state(), rates, 1, 0.01F, 1, mask},
            LambMoments{count, gradient, 0.5F, block.state(), rates, block.sums()},
            Update{count, block.state(), rates, 0.01F, block.coefficient(), nullptr, nullptr, error},
            Update{count, block.state(), rates, 0.01F, nullptr, block.messages(), mask},
            Compensate{count, block.at<float>(ExpAvg), 0.9F, gradient, 0.1F, error, block.sums()},
            Compensate{count, nullptr, 1, {}, 1, error, block.sums()},
            Average{count, block.messages(), messageBytes(count), ranks, error, block.sums()},
            Compress{count, error, block.sums() + 2, count + 5, block.messages(), block.sums()},
            Decompress{count, block.messages(), mask, error}};
}

bool agrees(double got, double want) {
    if (std::isnan(want))
        return std::isnan(got);
    return std::isinf(want) ? got == want : std::abs(got - want) <= 2e-6 * std::abs(want);
}

std::string compare(const Block& got, const Block& want) {
    for (int slot = 0; slot < 2; ++slot)
        if (!agrees(got.sums()[slot], want.sums()[slot]))
            return "a sum is " + std::to_string(got.sums()[slot]) + ", not " + std::to_string(want.sums()[slot]);
    // Processors differ in which NaN they make, in fp32 and, by its sign, in fp16.
    const auto bothNan = [&](std::size_t at) {
        const auto isNan = [&](const Block& block) {
            if (block.test.type == FloatType::F16 && (at - headBytes) / block.stride() == Weights)
                return std::isnan(fromFloat16(*reinterpret_cast<const std::uint16_t*>(block.base + at / 2 * 2)));
            return std::isnan(*reinterpret_cast<const float*>(block.base + at / 4 * 4));
        };
        return want.test.nonFinite && isNan(got) && isNan(want);
    };
    for (std::size_t at = 2 * sizeof(double); at < want.bytes(); ++at)
        if (got.base[at] != want.base[at] && !bothNan(at))
            return "byte " + std::to_string((at - headBytes) % want.stride()) + " of buffer " +
                   std::to_string((at - headBytes) / want.stride()) + " differs";
    return {};
}

} // namespace

std::vector<PassCase> passCases(const std::vector<std::int64_t>& counts) {
    std::vector<PassCase> cases;
    for (std::int64_t count : counts)
        for (int misalignment : {0, 1, 3})
            for (FloatType type : {FloatType::F32, FloatType::F16, FloatType::BF16})
                cases.push_back({count, misalignment, type, misalignment == 3});
    return cases;
}

std::string differenceFromScalar(const PassCase& test, const PassRunner& runner) {
    std::vector<std::byte> start(Block{test, nullptr}.bytes(), std::byte{0x5A});
    fill({test, start.data()});
    for (std::size_t index = 0; index < passesOn({test, start.data()}).size(); ++index) {
        std::vector<std::byte> want = start;
        std::vector<std::byte> got = start;
        runScalar(passesOn({test, want.data()})[index]);
        runner(got, [&](std::byte* base) { return passesOn({test, base})[index]; });
        if (const std::string difference = compare({test, got.data()}, {test, want.data()}); !difference.empty())
            return "pass " + std::to_string(index) + " on " + std::to_string(test.count) + " elements of type " +
                   std::to_string(static_cast<int>(test.type)) + ", misaligned by " +
                   std::to_string(test.misalignment) + ": " + difference;
    }
    return {};
}

} // namespace shardscope::testing
