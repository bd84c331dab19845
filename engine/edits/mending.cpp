#include "engine/edits/mending.h"

#include "kernels/exponents.h"

#include <mutex>
#include <numeric>

namespace shardscope {
namespace {

template <class Real>
bool areAllFinite(const std::vector<Real>& values) {
    return !kernels::anyFullExponent(std::as_bytes(std::span(values)),
                                     sizeof(Real) == sizeof(double) ? 0x7FF0'0000'0000'0000 : 0x7F80'0000'7F80'0000);
}

class FirstFinite : public ElementOperation<FirstFinite> {
public:
    using ElementOperation::ElementOperation;

    template <class Real>
    void compute(const Region& region, std::vector<Real>& result) const {
        region.read(m_operands.front(), result);
        std::vector<Real> spare;
        for (std::size_t next = 1; next < m_operands.size() && !areAllFinite(result); ++next) {
            region.read(m_operands[next], spare);
            for (std::size_t i = 0; i < result.size(); ++i)
                result[i] = !std::isfinite(result[i]) && std::isfinite(spare[i]) ? spare[i] : result[i];
        }
    }
};

class ReplicaMedian : public ElementOperation<ReplicaMedian> {
public:
    using ElementOperation::ElementOperation;

    template <class Real>
    void compute(const Region& region, std::vector<Real>& result) const {
        std::vector<std::vector<Real>> copies(m_operands.size());
        for (std::size_t copy = 0; copy < copies.size(); ++copy)
            region.read(m_operands[copy], copies[copy]);
        result = copies.front();
        std::vector<Real> votes;
        for (std::size_t i = 0; i < result.size(); ++i) {
            votes.clear();
            for (const std::vector<Real>& copy : copies)
                if (std::isfinite(copy[i]))
                    votes.push_back(copy[i]);
            std::ranges::sort(votes);
            if (!votes.empty())
                result[i] = std::midpoint(votes[(votes.size() - 1) / 2], votes[votes.size() / 2]);
        }
    }
};

/// The operands are the own momentum and variance, and then the spare of the one that this gives.
class SoundMoment : public ElementOperation<SoundMoment> {
public:
    SoundMoment(const Moments& own, const Operand& spare, bool isVariance, UpdateBound bound)
        : ElementOperation({own.momentum, own.variance, spare}), m_isVariance(isVariance), m_bound(bound) {}

    template <class Real>
    void compute(const Region& region, std::vector<Real>& result) const {
        std::vector<Real> other;
        std::vector<Real> spare;
        std::vector<Real>& momenta = m_isVariance ? other : result;
        std::vector<Real>& variances = m_isVariance ? result : other;
        region.read(m_operands[0], momenta);
        region.read(m_operands[1], variances);
        const bool isBounded = std::isfinite(m_bound.most);
        for (std::size_t i = 0; i < result.size(); ++i) {
            const bool hasMomentum = std::isfinite(momenta[i]);
            const bool hasVariance = variances[i] >= 0 && std::isfinite(variances[i]) &&
                                     !(isBounded && hasMomentum &&
                                       std::abs(momenta[i]) > m_bound.most * (std::sqrt(variances[i]) + m_bound.eps));
            if (hasVariance && (hasMomentum || m_isVariance))
                continue;
            if (spare.empty())
                region.read(m_operands[2], spare);
            result[i] = spare[i];
        }
    }

private:
    bool m_isVariance;
    UpdateBound m_bound;
};

/// Returns the largest finite value in a range.
float largestIn(TensorReader& reader, const Operand& operand, Range range) {
    std::vector<float> values(range.size());
    reader.read(operand, range, values.data());
    float largest = 0;
    for (const float value : values)
        largest = value > largest && value <= std::numeric_limits<float>::max() ? value : largest;
    return largest;
}

} // namespace

class VarianceScale {
public:
    explicit VarianceScale(std::vector<Operand> others) : m_others(std::move(others)) {}

    /// Holds a tensor's own largest variance within what the other tensors make plausible, as a spike may have
    /// inflated it, and a fault emptied it.
    float plausible(float own, TensorReader& reader) const {
        constexpr float headroom = 10;
        const std::scoped_lock lock(m_mutex);
        if (!m_peaks)
            m_peaks = measure(reader);
        return m_peaks->empty() ? own : std::clamp(own, (*m_peaks)[m_peaks->size() / 2], headroom * m_peaks->back());
    }

private:
    /// Lists the largest variance in a sample of each tensor, in ascending order.
    std::vector<float> measure(TensorReader& reader) const {
        constexpr Index runs = 8;
        constexpr Index runLength = 2048;
        std::vector<float> peaks;
        for (const Operand& other : m_others) {
            const Index count = elementsOf(other.shape());
            float peak = 0;
            for (Index at = 0; at < count; at += std::max(runLength, count / runs))
                peak = std::max(peak, largestIn(reader, other, {at, std::min(at + runLength, count)}));
            if (peak > 0)
                peaks.push_back(peak);
        }
        std::ranges::sort(peaks);
        // Gradients ten thousand times the median tensor's are those of a spike too.
        while (!peaks.empty() && peaks.back() > 1e8F * peaks[(peaks.size() - 1) / 2])
            peaks.pop_back();
        return peaks;
    }

    std::vector<Operand> m_others;
    mutable std::mutex m_mutex;
    mutable std::optional<std::vector<float>> m_peaks;
};

namespace {

class SafeVariance : public BoxOperation {
public:
    SafeVariance(const Operand& own, std::shared_ptr<const VarianceScale> scale, double margin)
        : BoxOperation({own}), m_scale(std::move(scale)), m_margin(static_cast<float>(margin)) {}
    bool keepsPositions() const override { return false; }

private:
    void evaluateBox(const Values& values, TensorReader& reader, const Box& box, DType as,
                     std::byte* out) const override {
        storeResult<float>(values, std::vector(elementsOf(box.size), valueFor(reader)), as, out);
    }

    float valueFor(TensorReader& reader) const {
        constexpr Index step = 1 << 16;
        const std::scoped_lock lock(m_mutex);
        if (m_value > 0)
            return m_value;
        const Operand& own = m_operands.front();
        float largest = 0;
        for (Index at = 0, count = elementsOf(own.shape()); at < count; at += step)
            largest = std::max(largest, largestIn(reader, own, {at, std::min(at + step, count)}));
        m_value = std::min(m_margin * m_scale->plausible(largest, reader), std::numeric_limits<float>::max());
        if (m_value == 0)
            fail("no variance in the checkpoint shows how large the gradients of {} are. `--reset-optimizer '*'` "
                 "starts the entire optimizer anew",
                 own.name());
        return m_value;
    }

    std::shared_ptr<const VarianceScale> m_scale;
    float m_margin;
    mutable std::mutex m_mutex;
    mutable float m_value = 0;
};

} // namespace

Operand firstFinite(std::vector<Operand> operands) {
    const Operand first = operands.front();
    return first.with(std::make_shared<const FirstFinite>(std::move(operands)));
}

Operand medianOfReplicas(const Operand& operand) {
    std::vector<Operand> copies;
    for (const Replica& replica : operand.content().replicas)
        copies.emplace_back(Values(operand).tensor, Content{operand.content().role, operand.dtype(), {replica}});
    return operand.with(std::make_shared<const ReplicaMedian>(std::move(copies)));
}

Moments withSoundMoments(const Moments& own, const Moments& spare, UpdateBound bound) {
    return {own.momentum.with(std::make_shared<const SoundMoment>(own, spare.momentum, false, bound)),
            own.variance.with(std::make_shared<const SoundMoment>(own, spare.variance, true, bound))};
}

std::shared_ptr<const VarianceScale> varianceScaleOf(std::vector<Operand> others) {
    return std::make_shared<const VarianceScale>(std::move(others));
}

Operand safeVariance(const Operand& own, std::shared_ptr<const VarianceScale> scale, double margin, Shape shape) {
    return own.with(std::make_shared<const SafeVariance>(own, std::move(scale), margin), std::move(shape), own.dtype());
}

} // namespace shardscope
