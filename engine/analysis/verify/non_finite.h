#pragma once

// `verify`, `latest`, `doctor` and a run that resumes all judge NaN and Inf here.

#include "engine/analysis/values/damage.h"
#include "kernels/statistics.h"

namespace shardscope {

inline constexpr std::string_view nonFiniteCode = "non_finite";

/// `tally` covers an entire replica that is not all finite. Infinities that a mask is made of give only a note.
Finding nonFiniteFinding(const Layout& layout, const Tensor& tensor, const Content& content, std::size_t replica,
                         const kernels::Tally& tally);

/// Looks at the records' bytes while they are read for their CRCs, so that finite values are never read twice.
class NonFiniteScreen {
public:
    explicit NonFiniteScreen(const Layout& layout);

    /// Any thread may call it. `bytes` start at an element.
    void look(FileId file, std::int32_t record, std::span<const std::byte> bytes);
    /// Counts and locates the values in the tensors of those records that may have any.
    std::vector<Finding> findings(Task& task) const;

private:
    struct Watch {
        /// The mask is 0 for a record without floats.
        std::uint64_t exponents = 0;
        std::atomic<bool> suspect = false;
    };
    bool isSuspect(const Replica& replica) const;

    const Layout& m_layout;
    std::vector<std::vector<Watch>> m_records;
};

enum class SampleSize {
    /// This takes a few weights of a few tensors, which costs no more than reading the headers.
    Small,
    /// This takes all of a small checkpoint, moments included, and the same share of every tensor of a large one.
    Large
};

/// A sample finds a model that has diverged, and proves nothing about any other.
std::optional<Finding> sampleForNonFinite(const Layout& layout, SampleSize size = SampleSize::Small);

} // namespace shardscope
