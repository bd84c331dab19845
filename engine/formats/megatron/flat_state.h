#pragma once

// The distributed optimizer keeps a chunk's state in one flat buffer without names. The parameters lie in it in reverse
// order, in buckets, and each starts at a multiple of 64 within its bucket.

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/megatron/ranks.h"

#include <span>

namespace shardscope::megatron {

/// Positions count through the buckets, without the padding after each.
struct FlatBuffer {
    struct State {
        DType dtype = DType::F32;
        std::vector<Piece> pieces;
    };
    std::map<std::string, State> byRole;
    Index size = 0;
    /// This is empty where the files do not record the buckets' sizes.
    std::vector<Index> buckets;
};

/// Megatron calls the masters `param` or `fp32_param`.
std::string roleOfState(const std::string& key);

/// Reads what one optimizer has gathered from its data-parallel ranks. Its records count from `firstRecord`.
std::vector<FlatBuffer> gatheredBuffersIn(const py::Value& saved, FileId file, std::int32_t firstRecord = 0);

/// Picks the parameters that the experts' optimizer holds, or the other one.
std::vector<Held> parametersOf(std::vector<Held> held, const Degrees& degrees, bool ofExperts);
/// A buffer takes at most this many elements for them.
Index alignedSizeOf(const std::vector<Held>& parameters);

/// A run that overlaps its reductions closes the first chunk's buckets once they have this size.
std::optional<Index> bucketLimitOf(const py::Value& args, int dataRanks, const ModelChunk& chunk);
std::vector<Index> bucketsOf(const std::vector<Held>& parameters, std::optional<Index> limit);
/// Gives where each parameter starts, and refuses buckets that they do not fill exactly.
std::vector<Index> offsetsIn(const std::vector<Index>& buckets, const std::vector<Held>& parameters);

/// Collects state that was saved by position. It refuses state whose masters do not round to the weights.
class StatePlacer {
public:
    explicit StatePlacer(LayoutBuilder& builder);
    ~StatePlacer();

    /// Takes the first of a rank's buffers, and returns the others.
    std::span<const FlatBuffer> place(const std::vector<Held>& parameters, std::span<const FlatBuffer> buffers,
                                      std::optional<Index> bucketLimit);
    void place(const Held& parameter, const std::string& role, DType dtype, Placement placement, bool isSampled);
    /// Gives all of it to the tensors, which are unchanged until then.
    void commit();

private:
    struct Work;
    std::unique_ptr<Work> m_work;
};

void requireAllPlaced(std::span<const FlatBuffer> left);

} // namespace shardscope::megatron
