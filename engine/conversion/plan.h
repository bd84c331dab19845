#pragma once

#include "engine/formats/common/target.h"
#include "engine/layout/layout_index.h"

namespace shardscope {

/// Fills a run of one output record.
struct Fill {
    std::int32_t record = 0;
    /// The offset counts bytes from the start of the record.
    Index offset = 0;
    /// The values come from this tensor of the source.
    const Tensor* tensor = nullptr;
    const Content* content = nullptr;
    std::optional<std::size_t> replica;
    /// The slice and the range select the elements.
    const Slice* slice = nullptr;
    Range range;
    /// This is what is written: `content` itself, or its cast to the output's type.
    const Content* written = nullptr;

    Index bytes() const { return bytesOf(written->dtype, range.size()); }
};

/// The bytes that one rank of the target takes from one rank of the source.
struct Flow {
    int sourceRank = 0;
    int targetRank = 0;
    Index bytes = 0;
    SHARDSCOPE_FIELDS(sourceRank, targetRank, bytes)
};

/// Says how to make a target from a source. It touches no file, and lists its entries on demand.
class Plan {
public:
    /// Refuses a target that wants values which the source does not have.
    Plan(std::shared_ptr<const Layout> source, Target target, std::vector<std::shared_ptr<const Plan>> others = {});
    Plan(const Plan&) = delete;
    Plan& operator=(const Plan&) = delete;

    const Layout& source() const { return *m_source; }
    const Target& target() const { return m_target; }
    /// Lists this plan, and then those for the other models of the source's folder. All write into one output.
    std::vector<const Plan*> withOthers() const;
    /// The first counts this plan's files, and the second those of the others too.
    Index outputBytes() const;
    Index totalBytes() const;

    /// Returns the fills in file order, without overlap. Bytes of a record that no fill covers are zero.
    std::vector<Fill> fillsOf(FileId targetFile) const;
    /// The flows are ordered by target rank, then by source rank.
    std::vector<Flow> flows() const;
    /// Lists each source content that is read, once.
    std::vector<std::pair<const Tensor*, const Content*>> inputs() const;

private:
    std::shared_ptr<const Layout> m_source;
    Target m_target;
    std::vector<std::shared_ptr<const Plan>> m_others;
    PiecesByFile m_pieces;
    struct Origin {
        const Tensor* tensor;
        const Content* content;
        std::unique_ptr<const Content> cast;
    };
    std::unordered_map<const Content*, Origin> m_origins;
};

} // namespace shardscope
