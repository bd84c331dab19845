#pragma once

// Each pass over training state is a plain value. Every pointer belongs to the device that runs the pass, and needs
// only the alignment of its type. Results named `sums` are added to what is there, so they never visit the host. Below,
// u = m / (sqrt(v) + epsilon) + weightDecay * w.

#include <cstdint>
#include <variant>

namespace shardscope::kernels {

enum class FloatType : std::uint8_t { F32, F16, BF16 };

/// Weights or gradients in training precision. They may be null where a pass calls them optional.
struct Numbers {
    void* data = nullptr;
    FloatType type = FloatType::F32;
};

/// A compressed message is a float scale and then one bit per element, the first in the highest bit; 1 means +scale.
inline constexpr std::int64_t scaleBytes = sizeof(float);
constexpr std::int64_t messageBytes(std::int64_t elements) {
    return elements == 0 ? 0 : scaleBytes + (elements + 31) / 32 * 4;
}

/// The optimizer's state for a run of elements.
struct State {
    float* master = nullptr;
    float* expAvg = nullptr;
    float* expAvgSq = nullptr;
    /// These are optional, and receive the new master weights, rounded.
    Numbers weights;
};

struct Rates {
    float beta1 = 0;
    float oneMinusBeta1 = 0;
    float beta2 = 0;
    float oneMinusBeta2 = 0;
    float epsilon = 0;
    float weightDecay = 0;
};

/// sums[0] += the squares. It is the overflow check too: one non-finite value makes the sum non-finite.
struct SumSquares {
    std::int64_t count = 0;
    Numbers values;
    double* sums = nullptr;
};

/// Unscales and clips the gradient, updates both moments and the master, and rounds the weights.
struct AdamStep {
    std::int64_t count = 0;
    Numbers gradient;
    float gradientScale = 1;
    State state;
    /// Its weight decay is Adam's, which is added to the gradient.
    Rates rates;
    /// AdamW sets this to 1 - lr * weight decay.
    float shrink = 1;
    /// These are lr / (1 - beta1^step), and sqrt(1 - beta2^step).
    float stepSize = 0;
    float varianceCorrection = 1;
    /// The mask is optional. A weight whose mask is 0 only decays.
    const std::uint8_t* mask = nullptr;
};

/// LAMB's first pass: updates both moments; sums[0] += w^2 and sums[1] += u^2.
struct LambMoments {
    std::int64_t count = 0;
    Numbers gradient;
    float gradientScale = 1;
    State state;
    Rates rates;
    double* sums = nullptr;
};

/// w -= stepSize * coefficient * u, and rounds the weights.
struct Update {
    std::int64_t count = 0;
    State state;
    Rates rates;
    float stepSize = 0;
    /// The coefficient is optional.
    const float* coefficient = nullptr;
    /// If a message is given, it first replaces the momentum.
    const std::uint8_t* message = nullptr;
    /// If a mask is given, the momentum is first set to zero where it is 0.
    const std::uint8_t* mask = nullptr;
    /// If an accumulator is given, it also receives the change of the weights.
    float* accumulator = nullptr;
};

/// A worker's first pass: error += keep * momentum + gain * gradient, either of which may be null; sums[0] += error^2.
struct Compensate {
    std::int64_t count = 0;
    const float* momentum = nullptr;
    float keep = 1;
    Numbers gradient;
    float gain = 1;
    float* error = nullptr;
    double* sums = nullptr;
};

/// A server's first pass: error += the mean of `ranks` messages that lie `pitch` bytes apart; sums[0] += error^2.
struct Average {
    std::int64_t count = 0;
    const std::uint8_t* messages = nullptr;
    std::int64_t pitch = 0;
    int ranks = 1;
    float* error = nullptr;
    double* sums = nullptr;
};

/// The second pass of both: writes the message of `error` at the scale sqrt(*squares / population), and leaves in
/// `error` what the message lacks; sums[0] += error^2.
struct Compress {
    std::int64_t count = 0;
    float* error = nullptr;
    const double* squares = nullptr;
    std::int64_t population = 0;
    std::uint8_t* message = nullptr;
    double* sums = nullptr;
};

struct Decompress {
    std::int64_t count = 0;
    const std::uint8_t* message = nullptr;
    /// If a mask is given, the result is zero where it is 0.
    const std::uint8_t* mask = nullptr;
    float* values = nullptr;
};

using Pass = std::variant<SumSquares, AdamStep, LambMoments, Update, Compensate, Average, Compress, Decompress>;

/// This is the reference. The other back ends give the same elements bit for bit, and sums that differ by rounding.
void runScalar(const Pass& pass);
/// Uses the best instructions of this CPU.
void runVectorized(const Pass& pass);

} // namespace shardscope::kernels
