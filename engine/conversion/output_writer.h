#pragma once

#include "engine/conversion/plan.h"
#include "engine/layout/prefetch.h"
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

/// Tells the scout what these bytes of a file are made from. `fills` are the file's.
void rehearse(const File& file, const std::vector<Fill>& fills, Range bytes, Scout& scout);

/// Writes a span as chunks, which any threads may take in any order.
class OutputWriter {
public:
    /// `chunkBytes` is a multiple of 64. A file that this span covers is created; one that others write too must exist.
    OutputWriter(const Plan& plan, FileSpan span, const Location& path, Index chunkBytes, bool sync);

    static Index chunksOf(const FileSpan& span, Index chunkBytes);
    static Range bytesOfChunk(const FileSpan& span, Index chunkBytes, Index chunk);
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
    std::shared_ptr<const Input> inputOf(const Location& copied) const;
    void finishChunk(Index chunk, std::vector<PartialCrc> crcs);
    /// Returns how much of the file must have been written before the field can be.
    Index dueAt(const FileImage::CrcField& field) const;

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
    /// A store that sends a part only once holds it back for these fields, so they are filled in as soon as possible.
    /// The next one that is due comes last.
    std::vector<FileImage::CrcField> m_openFields;

    mutable std::mutex m_mutex;
    mutable std::map<Location, std::shared_ptr<const Input>> m_copied;
    std::vector<std::uint32_t> m_recordCrcs;
    /// The chunks before this one are written, and counted in m_crcs. Later ones wait in m_early.
    Index m_nextChunk = 0;
    std::vector<PartialCrc> m_crcs;
    std::map<Index, std::vector<PartialCrc>> m_early;
    Index m_flushedChunks = 0;
};

} // namespace shardscope
