#pragma once

#include "engine/layout/layout.h"

#include <span>

namespace shardscope {

class ChecksumAudit;
class Prefetch;

/// Opens a layout's files on demand, and uses at most a quarter of the process's limit at once. Threads share one.
class SourceFiles {
public:
    /// With an audit, every read also counts towards its record's CRC.
    explicit SourceFiles(const Layout& layout, ChecksumAudit* audit = nullptr);
    /// These files read nothing, and only tell `onRead` which bytes of a file they were asked for.
    SourceFiles(const Layout& layout, std::function<void(FileId, Range)> onRead);
    ~SourceFiles();

    const Layout& layout() const { return m_layout; }
    /// `offset` counts bytes from the start of the record. Throws if the file is missing, damaged or was replaced.
    void read(FileId file, std::int32_t record, Index offset, std::span<std::byte> into);
    /// Throws, naming the file, if one has changed or vanished since the layout was read.
    void checkUnchanged() const;

    std::shared_ptr<const Input> open(FileId file);
    void serveFrom(const Prefetch* prefetch) { m_prefetch = prefetch; }

private:
    struct Pool;
    const Layout& m_layout;
    ChecksumAudit* m_audit = nullptr;
    const Prefetch* m_prefetch = nullptr;
    std::function<void(FileId, Range)> m_onRead;
    std::unique_ptr<Pool> m_pool;
};

struct Values {
    const Tensor& tensor;
    const Content& content;
    /// It picks one stored replica. Without it, the values are the first replica's or the expression's.
    std::optional<std::size_t> replica = {};
};

/// Reads elements of logical tensors, however they are cut. Each thread needs its own, for its scratch buffers.
/// Elements that no readable piece holds are an error, never zeros. `out` is aligned for the type that is asked for.
class TensorReader {
public:
    explicit TensorReader(SourceFiles& files);
    ~TensorReader();

    /// Reads a range of the flattened tensor.
    void read(const Values& values, Range range, DType as, std::byte* out);
    void read(const Values& values, Range range, float* out) {
        read(values, range, DType::F32, reinterpret_cast<std::byte*>(out));
    }
    /// Reads a box, in row-major order.
    void read(const Values& values, const Box& box, DType as, std::byte* out);
    /// Reads a range of a flattened slice of the tensor, which need not be how it is stored. Padding becomes zero.
    void read(const Values& values, const Slice& slice, Range range, DType as, std::byte* out);

    /// Names a part of an expression's values by its first element and its type.
    using CacheKey = std::tuple<const Expression*, Index, DType>;
    /// Keeps the last few parts that are costly to compute in small steps. The result is valid until the next read.
    const std::byte* cached(const CacheKey& key, Index bytes, const std::function<void(std::byte*)>& compute);

private:
    class Gatherer;
    std::unique_ptr<Gatherer> m_gatherer;
    std::vector<std::pair<CacheKey, std::unique_ptr<std::byte[]>>> m_cache;
};

} // namespace shardscope
