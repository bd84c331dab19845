#include "kernels/optimizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

// The passes use operators and keep vectors in classes, which vectors without a fixed size do not allow.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optimizer_highway.cpp"
#include <hwy/foreach_target.h>

#include "kernels/float16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardscope::kernels::HWY_NAMESPACE {
namespace {

using Vec = Floats;
constexpr int lanes = static_cast<int>(hn::MaxLanes(FloatTag()));
constexpr int bytesOfSigns = (lanes + 7) / 8;
static_assert(lanes <= 16);

/// Each lane has one of these bits in two bytes of a message, read as a little-endian word.
constexpr std::int32_t laneBits[16] = {0x80,   0x40,   0x20,   0x10,   0x08,   0x04,   0x02,   0x01,
                                       0x8000, 0x4000, 0x2000, 0x1000, 0x0800, 0x0400, 0x0200, 0x0100};

HWY_INLINE Vec splat(float value) {
    return hn::Set(FloatTag(), value);
}

HWY_INLINE Vec root(Vec value) {
    return hn::Sqrt(value);
}

HWY_INLINE unsigned reverseEachByte(unsigned word) {
    word = (word & 0xF0F0U) >> 4 | (word & 0x0F0FU) << 4;
    word = (word & 0xCCCCU) >> 2 | (word & 0x3333U) << 2;
    return (word & 0xAAAAU) >> 1 | (word & 0x5555U) << 1;
}

/// The last, partial vector travels through a buffer, so that every element meets the same instructions.
class Cursor {
public:
    explicit HWY_INLINE Cursor(std::int64_t count) : m_left(count) {}
    static bool leads() { return true; }
    HWY_INLINE bool more() const { return m_left > 0; }
    HWY_INLINE bool isFull() const { return HWY_LIKELY(m_left >= lanes); }
    HWY_INLINE std::size_t position() const { return m_at; }
    HWY_INLINE auto valid() const { return hn::FirstN(FloatTag(), static_cast<std::size_t>(m_left)); }

    HWY_INLINE void advance() {
        m_at += lanes;
        m_left -= lanes;
    }

    HWY_INLINE Vec load(const float* from) const {
        float rest[lanes];
        return hn::LoadU(FloatTag(), source(from, rest));
    }

    HWY_INLINE Vec load(Numbers from) const {
        if (from.type == FloatType::F32)
            return load(static_cast<const float*>(from.data));
        std::uint16_t rest[lanes];
        const std::uint16_t* halves = source(static_cast<const std::uint16_t*>(from.data), rest);
        return from.type == FloatType::F16 ? loadFloat16(halves) : loadBfloat16(halves);
    }

    HWY_INLINE void store(Vec value, float* to) const {
        float rest[lanes];
        hn::StoreU(value, FloatTag(), isFull() ? to + m_at : rest);
        finish(rest, to);
    }

    HWY_INLINE void store(Vec value, Numbers to) const {
        if (to.type == FloatType::F32)
            return store(value, static_cast<float*>(to.data));
        std::uint16_t rest[lanes];
        auto* halves = static_cast<std::uint16_t*>(to.data);
        if (to.type == FloatType::F16)
            storeFloat16(value, isFull() ? halves + m_at : rest);
        else
            storeBfloat16(value, isFull() ? halves + m_at : rest);
        finish(rest, halves);
    }

    HWY_INLINE Vec masked(Vec value, const std::uint8_t* mask) const {
        std::uint8_t rest[lanes];
        const Ints keep = hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<std::uint8_t, FloatTag>(), source(mask, rest)));
        return hn::IfThenZeroElse(hn::RebindMask(FloatTag(), hn::Eq(keep, hn::Zero(IntTag()))), value);
    }

    // A message is padded to four bytes, so a partial vector can use all of its bytes.
    HWY_INLINE Vec unpack(const std::uint8_t* bits, float scale) const {
        std::int32_t word = 0;
        std::memcpy(&word, bits + m_at / 8, bytesOfSigns);
        const auto set = hn::TestBit(hn::Set(IntTag(), word << bitInByte()), hn::LoadU(IntTag(), laneBits));
        return hn::IfThenElse(hn::RebindMask(FloatTag(), set), splat(scale), splat(-scale));
    }

    HWY_INLINE Vec pack(Vec value, std::uint8_t* bits, float scale) const {
        auto positive = hn::Ge(value, splat(0));
        if (!isFull())
            positive = hn::And(positive, valid());
        std::uint8_t lowFirst[8] = {};
        hn::StoreMaskBits(FloatTag(), positive, lowFirst);
        unsigned word = reverseEachByte(lowFirst[0] | static_cast<unsigned>(lowFirst[1]) << 8) >> bitInByte();
        if (bitInByte() != 0)
            word |= bits[m_at / 8];
        std::memcpy(bits + m_at / 8, &word, bytesOfSigns);
        return hn::IfThenElse(positive, splat(scale), splat(-scale));
    }

private:
    HWY_INLINE unsigned bitInByte() const { return lanes >= 8 ? 0 : m_at % 8; }

    template <class T>
    HWY_INLINE const T* source(const T* from, T (&rest)[lanes]) const {
        if (isFull())
            return from + m_at;
        std::memset(rest, 0, sizeof rest);
        std::memcpy(rest, from + m_at, static_cast<std::size_t>(m_left) * sizeof(T));
        return rest;
    }

    template <class T>
    HWY_INLINE void finish(const T (&rest)[lanes], T* to) const {
        if (!isFull())
            std::memcpy(to + m_at, rest, static_cast<std::size_t>(m_left) * sizeof(T));
    }

    std::size_t m_at = 0;
    std::int64_t m_left;
};

/// Floats sum short runs and a double sums the runs, so the error does not grow with the length.
class Total {
public:
    HWY_INLINE Total() : m_run(splat(0)) {}

    HWY_INLINE void add(const Cursor& at, Vec value) {
        m_run = m_run + (at.isFull() ? value : hn::IfThenElseZero(at.valid(), value));
        if (HWY_UNLIKELY(at.position() % (lanes * 32) == 0))
            closeRun();
    }

    HWY_INLINE void addTo(double* sums, int slot) {
        closeRun();
        sums[slot] += m_sum;
    }

private:
    HWY_INLINE void closeRun() {
        m_sum += hn::GetLane(hn::SumOfLanes(FloatTag(), m_run));
        m_run = splat(0);
    }

    Vec m_run;
    double m_sum = 0;
};

#undef SHARDSCOPE_PASS
#define SHARDSCOPE_PASS HWY_INLINE
#include "kernels/optimizer_passes-inl.h"

template <class Chosen>
HWY_NOINLINE void runIf(const Pass& pass) {
    if (const auto* chosen = std::get_if<Chosen>(&pass))
        run(*chosen);
}

template <class... Passes>
void runAny(const std::variant<Passes...>& pass) {
    (runIf<Passes>(pass), ...);
}

} // namespace

void runPass(const Pass& pass) {
    runAny(pass);
}

} // namespace shardscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardscope::kernels {

HWY_EXPORT(runPass);

void runVectorized(const Pass& pass) {
    HWY_DYNAMIC_DISPATCH(runPass)(pass);
}

} // namespace shardscope::kernels
#endif
