#include "kernels/float16.h"
#include "kernels/optimizer.h"

#include <cmath>

namespace shardscope::kernels {
namespace {

using Vec = float;

Vec splat(float value) {
    return value;
}

Vec root(Vec value) {
    return std::sqrt(value);
}

class Cursor {
public:
    explicit Cursor(std::int64_t count) : m_count(count) {}
    static bool leads() { return true; }
    bool more() const { return m_at < m_count; }
    void advance() { ++m_at; }

    Vec load(const float* from) const { return from[m_at]; }
    void store(Vec value, float* to) const { to[m_at] = value; }

    Vec load(Numbers from) const {
        if (from.type == FloatType::F32)
            return load(static_cast<const float*>(from.data));
        const std::uint16_t half = static_cast<const std::uint16_t*>(from.data)[m_at];
        return from.type == FloatType::F16 ? fromFloat16(half) : fromBfloat16(half);
    }

    void store(Vec value, Numbers to) const {
        if (to.type == FloatType::F32)
            return store(value, static_cast<float*>(to.data));
        static_cast<std::uint16_t*>(to.data)[m_at] = to.type == FloatType::F16 ? toFloat16(value) : toBfloat16(value);
    }

    Vec masked(Vec value, const std::uint8_t* mask) const { return mask[m_at] != 0 ? value : 0; }
    Vec unpack(const std::uint8_t* bits, float scale) const { return (bits[m_at / 8] & bit()) != 0 ? scale : -scale; }

    /// Writes the sign, and returns what unpack() will give for it.
    Vec pack(Vec value, std::uint8_t* bits, float scale) const {
        const int earlier = m_at % 8 == 0 ? 0 : bits[m_at / 8];
        bits[m_at / 8] = static_cast<std::uint8_t>(earlier | (value >= 0 ? bit() : 0));
        return unpack(bits, scale);
    }

private:
    int bit() const { return 0x80 >> (m_at % 8); }

    std::int64_t m_count;
    std::int64_t m_at = 0;
};

class Total {
public:
    void add(const Cursor&, Vec value) { m_sum += value; }
    void addTo(double* sums, int slot) const { sums[slot] += m_sum; }

private:
    double m_sum = 0;
};

#define SHARDSCOPE_PASS inline
#include "kernels/optimizer_passes-inl.h"

} // namespace

void runScalar(const Pass& pass) {
    std::visit([](const auto& chosen) { run(chosen); }, pass);
}

} // namespace shardscope::kernels
