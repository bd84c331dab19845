#pragma once

#include "engine/conversion/plan.h"
#include "engine/layout/tensor_reader.h"
#include "engine/storage/store.h"

#include <map>
#include <mutex>

namespace shardscope {

/// Bytes of one of a plan's files. They begin at a multiple of 64, and so never inside an element.
struct FileSpan {
    FileId file = 0;
    Range bytes;
};

/// The CRC of consecutive bytes of an output record.
struct PartialCrc {
    std::int32_t record = 0;
    std::uint32_t crc = 0;
    Index bytes = 0;
    SHARDSCOPE_FIELDS(record, crc, bytes)
};

/// Fills in a file's CRC fields. `parts` cover its checksummed records, in file order.
void writeChecksums(const Plan& plan, FileId file, OutputStream& stream, const std::vector<PartialCrc>& parts);

/// Writes a span as chunks, which any threads may take in any order.
class OutputWriter {
public:
    /// `chunkBytes` is a multiple of 64. A file that this span covers is created; one that others write too must exist.
    OutputWriter(const Plan& plan, FileSpan span, const Location& path, Index chunkBytes, bool sync);

    static Index chunksOf(const FileSpan& span, Index chunkBytes);
    /// Returns the bytes written. The last chunk to finish closes the file, and completes it if the span covers it.
    Index writeChunk(Index chunk, TensorReader& reader, std::byte* buffer);
    bool writesEntireFile() const { return m_span.bytes.size() == m_file.stamp.size; }
    /// The CRCs are valid once all chunks are written.
    const std::vector<PartialCrc>& crcs() const { return m_crcs; }

private:
    /// A run of the file, and what goes there.
    struct Segment {
        Range bytes;
        std::variant<const Fill*, const FileImage::Literal*, const FileImage::Copy*> source;
    };

    void produce(const Segment& segment, Range wanted, TensorReader& reader, std::byte* out) const;
    void finishChunk(Index chunk, std::vector<PartialCrc> crcs);

    const Plan& m_plan;
    const FileSpan m_span;
    const File& m_file;
    Index m_chunkBytes;
    bool m_sync;
    std::unique_ptr<OutputStream> m_stream;
    std::vector<Fill> m_fills;
    std::vector<Segment> m_segments;
    /// These records need a CRC. They are in file order.
    std::vector<std::int32_t> m_checksummed;

    std::mutex m_mutex;
    /// The chunks before this one are written, and counted in m_crcs. Later ones wait in m_early.
    Index m_nextChunk = 0;
    std::vector<PartialCrc> m_crcs;
    std::map<Index, std::vector<PartialCrc>> m_early;
    Index m_flushedChunks = 0;
};

} // namespace shardscope
