// How a GPU's threads share a pass. Nothing here needs CUDA, so that tests can run every thread on the CPU. The file is
// included inside a namespace, after kernels/float16.h and these definitions:
//
//   SHARDSCOPE_THREAD            the functions' attributes
//   threadIndex(), threadCount() within the grid, which is made of full warps
//   ballot(bool)                 one bit from each lane of the warp; all of them call it together
//   widenHalf(), narrowHalf()    fp16 to float and back

inline constexpr int warpLanes = 32;

/// A thread has this many elements in flight. A sum reads only one buffer, so it needs more to fill the bus.
template <class Chosen>
inline constexpr int elementsPerThread = std::is_same_v<Chosen, SumSquares> ? 16 : 8;

/// The elements of a pass that a walk covers. A tile is what a warp takes at once.
enum class Walk {
    Tiles, ///< This covers the full tiles, by vectors of four.
    Rest,  ///< This covers what those leave, by single elements.
    All,   ///< This covers all by single elements, where a buffer is not aligned for vectors.
};

template <class T, int Width>
struct alignas(sizeof(T) * Width) Packet {
    T at[Width];
};

template <Walk Part, int Size>
struct Threads {
    static constexpr int width = Part == Walk::Tiles ? 4 : 1;
    static constexpr int tile = warpLanes * Size;

    struct Vec {
        float at[Size];

        template <class Operation>
        SHARDSCOPE_THREAD Vec with(Vec other, Operation operation) const {
            for (int i = 0; i < Size; ++i)
                other.at[i] = operation(at[i], other.at[i]);
            return other;
        }

        SHARDSCOPE_THREAD Vec operator+(Vec other) const {
            return with(other, [](float a, float b) { return a + b; });
        }
        SHARDSCOPE_THREAD Vec operator-(Vec other) const {
            return with(other, [](float a, float b) { return a - b; });
        }
        SHARDSCOPE_THREAD Vec operator*(Vec other) const {
            return with(other, [](float a, float b) { return a * b; });
        }
        SHARDSCOPE_THREAD Vec operator/(Vec other) const {
            return with(other, [](float a, float b) { return a / b; });
        }
    };

    static SHARDSCOPE_THREAD Vec splat(float value) {
        return Vec{}.with({}, [value](float, float) { return value; });
    }

    static SHARDSCOPE_THREAD Vec root(Vec value) {
        return value.with({}, [](float a, float) { return sqrtf(a); });
    }

    /// A tile is rows of one packet per lane, so that each access of a warp is contiguous. Lanes past the end stay with
    /// their warp, which needs them for its ballots.
    class Cursor {
    public:
        explicit SHARDSCOPE_THREAD Cursor(std::int64_t count)
            : m_tile((Part == Walk::Rest ? count / tile * tile : 0) + std::int64_t{threadIndex() / warpLanes} * tile),
              m_end(Part == Walk::Tiles ? count / tile * tile : count), m_lane(threadIndex() % warpLanes) {}

        static SHARDSCOPE_THREAD bool leads() { return threadIndex() == 0; }
        SHARDSCOPE_THREAD bool more() const { return m_tile < m_end; }
        SHARDSCOPE_THREAD void advance() { m_tile += std::int64_t{threadCount()} * Size; }
        SHARDSCOPE_THREAD bool valid(int i) const { return Part == Walk::Tiles || m_tile + inTile(i) < m_end; }

        SHARDSCOPE_THREAD Vec load(const float* from) const {
            return read(from, [](float value) { return value; });
        }

        SHARDSCOPE_THREAD Vec load(Numbers from) const {
            if (from.type == FloatType::F32)
                return load(static_cast<const float*>(from.data));
            const auto* halves = static_cast<const std::uint16_t*>(from.data);
            if (from.type == FloatType::F16)
                return read(halves, [](std::uint16_t half) { return widenHalf(half); });
            return read(halves, [](std::uint16_t half) { return fromBfloat16(half); });
        }

        SHARDSCOPE_THREAD void store(Vec values, float* to) const {
            write(values, to, [](float value) { return value; });
        }

        SHARDSCOPE_THREAD void store(Vec values, Numbers to) const {
            if (to.type == FloatType::F32)
                return store(values, static_cast<float*>(to.data));
            auto* halves = static_cast<std::uint16_t*>(to.data);
            if (to.type == FloatType::F16)
                return write(values, halves, [](float value) { return narrowHalf(value); });
            write(values, halves, [](float value) { return toBfloat16(value); });
        }

        SHARDSCOPE_THREAD Vec masked(Vec values, const std::uint8_t* mask) const {
            const Vec keep = read(mask, [](std::uint8_t byte) { return byte != 0 ? 1.0F : 0.0F; });
            return values.with(keep, [](float value, float kept) { return kept != 0 ? value : 0.0F; });
        }

        SHARDSCOPE_THREAD Vec unpack(const std::uint8_t* bits, float scale) const {
            Vec values;
            for (int i = 0; i < Size; i += width) {
                const int byte = valid(i) ? bits[m_tile / 8 + inTile(i) / 8] : 0;
                for (int k = 0; k < width; ++k)
                    values.at[i + k] = (byte << inTile(i) % 8 & 0x80 >> k) != 0 ? scale : -scale;
            }
            return values;
        }

        /// Each lane writes one byte of the tile's 32, from the ballots of the row in which that byte lies.
        SHARDSCOPE_THREAD Vec pack(Vec values, std::uint8_t* bits, float scale) const {
            static_assert(tile == 8 * warpLanes);
            constexpr int bytesPerRow = warpLanes * width / 8;
            unsigned row[width] = {};
            for (int i = 0; i < Size; ++i) {
                const bool positive = valid(i) && values.at[i] >= 0;
                const unsigned votes = ballot(positive);
                if (m_lane / bytesPerRow == i / width)
                    row[i % width] = votes >> (m_lane % bytesPerRow * 8 / width);
                values.at[i] = positive ? scale : -scale;
            }
            unsigned byte = 0;
            for (int bit = 0; bit < 8; ++bit)
                byte |= (row[bit % width] >> (bit / width) & 1U) << (7 - bit);
            if (Part == Walk::Tiles || m_tile + m_lane * 8 < m_end)
                bits[m_tile / 8 + m_lane] = static_cast<std::uint8_t>(byte);
            return values;
        }

    private:
        /// Returns where this thread's element `i` lies.
        SHARDSCOPE_THREAD int inTile(int i) const { return (i / width * warpLanes + m_lane) * width + i % width; }

        template <class T, class Widen>
        SHARDSCOPE_THREAD Vec read(const T* from, Widen widen) const {
            Packet<T, width> packets[Size / width] = {};
            for (int i = 0; i < Size; i += width)
                if (valid(i))
                    packets[i / width] = *reinterpret_cast<const Packet<T, width>*>(from + m_tile + inTile(i));
            Vec values;
            for (int i = 0; i < Size; ++i)
                values.at[i] = widen(packets[i / width].at[i % width]);
            return values;
        }

        template <class T, class Narrow>
        SHARDSCOPE_THREAD void write(Vec values, T* to, Narrow narrow) const {
            for (int i = 0; i < Size; i += width) {
                Packet<T, width> packet;
                for (int k = 0; k < width; ++k)
                    packet.at[k] = narrow(values.at[i + k]);
                if (valid(i))
                    *reinterpret_cast<Packet<T, width>*>(to + m_tile + inTile(i)) = packet;
            }
        }

        std::int64_t m_tile;
        std::int64_t m_end;
        int m_lane;
    };

    /// One thread's sum. The caller adds up those of the grid.
    class Total {
    public:
        SHARDSCOPE_THREAD void add(const Cursor& at, Vec values) {
            float sum = 0;
            for (int i = 0; i < Size; ++i)
                sum += at.valid(i) ? values.at[i] : 0;
            m_sum += sum;
        }

        SHARDSCOPE_THREAD void addTo(double* sums, int slot) const { sums[slot] += m_sum; }

    private:
        double m_sum = 0;
    };

#define SHARDSCOPE_PASS static SHARDSCOPE_THREAD
#include "kernels/optimizer_passes-inl.h"
#undef SHARDSCOPE_PASS
};

/// Runs this thread's share of a pass.
template <bool Aligned, class Chosen>
SHARDSCOPE_THREAD void runThread(const Chosen& pass) {
    constexpr int size = elementsPerThread<Chosen>;
    if constexpr (Aligned) {
        Threads<Walk::Tiles, size>::run(pass);
        if (threadIndex() < warpLanes)
            Threads<Walk::Rest, size>::run(pass);
    } else {
        Threads<Walk::All, size>::run(pass);
    }
}

template <class T>
bool takesVectors(const T* buffer) {
    return reinterpret_cast<std::uintptr_t>(buffer) % alignof(Packet<T, 4>) == 0;
}

inline bool takesVectors(Numbers numbers) {
    return numbers.type == FloatType::F32 ? takesVectors(static_cast<float*>(numbers.data))
                                          : takesVectors(static_cast<std::uint16_t*>(numbers.data));
}

inline bool takesVectors(const State& state) {
    return takesVectors(state.master) && takesVectors(state.expAvg) && takesVectors(state.expAvgSq) &&
           takesVectors(state.weights);
}

/// Tells whether every buffer that the pass has is aligned for vectors. Messages are read by the byte.
template <class Chosen>
bool isAligned(const Chosen& pass) {
    bool aligned = true;
    if constexpr (requires { pass.values; })
        aligned &= takesVectors(pass.values);
    if constexpr (requires { pass.gradient; })
        aligned &= takesVectors(pass.gradient);
    if constexpr (requires { pass.state; })
        aligned &= takesVectors(pass.state);
    if constexpr (requires { pass.mask; })
        aligned &= takesVectors(pass.mask);
    if constexpr (requires { pass.accumulator; })
        aligned &= takesVectors(pass.accumulator);
    if constexpr (requires { pass.momentum; })
        aligned &= takesVectors(pass.momentum);
    if constexpr (requires { pass.error; })
        aligned &= takesVectors(pass.error);
    return aligned;
}
