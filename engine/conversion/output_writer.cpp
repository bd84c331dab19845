#include "engine/conversion/output_writer.h"

#include "engine/containers/crc32.h"

#include <cstring>

namespace shardscope {
namespace {

/// Writeback starts after this many bytes, rather than at the end. Smaller requests cost more than they gain.
constexpr Index flushBytes = 16 << 20;

void produceFill(const Fill& fill, Range bytes, TensorReader& reader, std::byte* out) {
    const Values values{*fill.tensor, *fill.written, fill.replica};
    const DType dtype = fill.written->dtype;
    const int bits = bitsOf(dtype);
    if (bits % 8 == 0) {
        const Index first = fill.range.begin + bytes.begin * 8 / bits;
        const Range range{first, first + bytes.size() * 8 / bits};
        return reader.read(values, *fill.slice, range, dtype, out);
    }
    // Elements narrower than a byte go in groups of 8, which end on a byte boundary.
    const Range groups{bytes.begin / bits, ceilDiv(bytes.end, bits)};
    std::vector<std::byte> packed(groups.size() * bits);
    const Range elements{fill.range.begin + groups.begin * 8, fill.range.begin + groups.end * 8};
    reader.read(values, *fill.slice, intersect(elements, fill.range), dtype, packed.data());
    std::memcpy(out, packed.data() + bytes.begin % bits, bytes.size());
}

void checkCopies(const FileImage& image, const std::vector<std::uint32_t>& crcs) {
    for (const FileImage::Copy& copy : image.copies)
        if (copy.storage->crc && *copy.storage->crc != crcs[copy.record])
            fail("{} is damaged: the bytes from {} do not match their CRC", copy.storage->file->string(),
                 copy.storage->offset);
}

void writeField(OutputStream& stream, const FileImage::CrcField& field, const std::vector<std::uint32_t>& crcs) {
    stream.write(field.offset, std::as_bytes(std::span(&crcs[field.record], 1)));
}

} // namespace

void writeChecksums(const Plan& plan, FileId file, OutputStream& stream, const std::vector<PartialCrc>& parts) {
    const FileImage& image = plan.target().images[file];
    std::vector<std::uint32_t> crcs(plan.target().layout.files[file].records.size());
    for (const PartialCrc& part : parts)
        crcs.at(part.record) = combineCrc32(crcs.at(part.record), part.crc, part.bytes);
    checkCopies(image, crcs);
    for (const FileImage::CrcField& field : image.crcFields)
        writeField(stream, field, crcs);
}

void rehearse(const File& file, const std::vector<Fill>& fills, Range bytes, Scout& scout) {
    const auto startOf = [&](const Fill& fill) { return file.records[fill.record].offset + fill.offset; };
    auto fill = std::ranges::partition_point(
        fills, [&](const Fill& each) { return startOf(each) + each.bytes() <= bytes.begin; });
    for (; fill != fills.end() && startOf(*fill) < bytes.end; ++fill) {
        const Range within = intersect({bytes.begin - startOf(*fill), bytes.end - startOf(*fill)}, {0, fill->bytes()});
        const int bits = bitsOf(fill->written->dtype);
        scout.read({*fill->tensor, *fill->content, fill->replica}, *fill->slice,
                   intersect({fill->range.begin + within.begin * 8 / bits, fill->range.begin + within.end * 8 / bits},
                             fill->range));
    }
}

OutputWriter::OutputWriter(const Plan& plan, FileSpan span, const Location& path, Index chunkBytes, bool sync)
    : m_plan(plan), m_span(span), m_file(plan.target().layout.files[span.file]), m_chunkBytes(chunkBytes), m_sync(sync),
      m_stream(writesEntireFile() ? path.store().create(path, m_file.stamp.size)
                                  : path.store().reopen(path, m_file.stamp.size)),
      m_fills(plan.fillsOf(span.file)), m_recordCrcs(m_file.records.size()) {
    const FileImage& image = plan.target().images[span.file];
    const auto add = [this](Index offset, Index bytes, auto* source) {
        if (bytes > 0)
            m_segments.push_back({{offset, offset + bytes}, source});
    };
    for (const Fill& fill : m_fills)
        add(m_file.records[fill.record].offset + fill.offset, fill.bytes(), &fill);
    for (const FileImage::Literal& literal : image.literals)
        add(literal.offset, std::ssize(*literal.bytes), &literal);
    for (const FileImage::Copy& copy : image.copies)
        add(m_file.records[copy.record].offset, copy.storage->bytes, &copy);
    std::ranges::sort(m_segments, {}, [](const Segment& segment) { return segment.bytes.begin; });
    Index end = 0;
    for (const Segment& segment : m_segments) {
        if (segment.bytes.begin < end || segment.bytes.end > m_file.stamp.size)
            fail("the plan for {} writes byte {} twice, or past the end", m_file.name, segment.bytes.begin);
        end = segment.bytes.end;
    }
    for (const FileImage::CrcField& field : image.crcFields)
        m_checksummed.push_back(field.record);
    for (const FileImage::Copy& copy : image.copies)
        if (copy.storage->crc)
            m_checksummed.push_back(copy.record);
    std::ranges::sort(m_checksummed, {}, [this](std::int32_t record) { return m_file.records[record].offset; });
    m_checksummed.erase(std::unique(m_checksummed.begin(), m_checksummed.end()), m_checksummed.end());
    if (writesEntireFile())
        m_openFields = image.crcFields;
    std::ranges::sort(m_openFields, std::greater(), [this](const auto& field) { return dueAt(field); });
    for (const FileImage::CrcField& field : m_openFields)
        m_stream->expectRewrite(field.offset, sizeof(std::uint32_t));
}

Index OutputWriter::dueAt(const FileImage::CrcField& field) const {
    const Record& record = m_file.records[field.record];
    return std::max<Index>(record.offset + record.bytes, field.offset + Index{sizeof(std::uint32_t)});
}

Range OutputWriter::bytesOfChunk(const FileSpan& span, Index chunkBytes, Index chunk) {
    const Index begin = span.bytes.begin + chunk * chunkBytes;
    return {begin, std::min(begin + chunkBytes, span.bytes.end)};
}

std::shared_ptr<const Input> OutputWriter::inputOf(const Location& copied) const {
    const std::scoped_lock lock(m_mutex);
    // All chunks come from one version of a file. Only a few stay open.
    if (m_copied.size() == 8 && !m_copied.contains(copied))
        m_copied.clear();
    std::shared_ptr<const Input>& input = m_copied[copied];
    return input ? input : input = copied.open();
}

Index OutputWriter::chunksOf(const FileSpan& span, Index chunkBytes) {
    return std::max<Index>(ceilDiv(span.bytes.size(), chunkBytes), 1);
}

void OutputWriter::produce(const Segment& segment, Range wanted, TensorReader& reader, std::byte* out) const {
    const Range within{wanted.begin - segment.bytes.begin, wanted.end - segment.bytes.begin};
    if (const auto* fill = std::get_if<const Fill*>(&segment.source)) {
        produceFill(**fill, within, reader, out);
    } else if (const auto* literal = std::get_if<const FileImage::Literal*>(&segment.source)) {
        std::memcpy(out, (*literal)->bytes->data() + within.begin, within.size());
    } else {
        const py::Storage& storage = *std::get<const FileImage::Copy*>(segment.source)->storage;
        inputOf(*storage.file)->read(storage.offset + within.begin, std::span(out, within.size()));
    }
}

Index OutputWriter::writeChunk(Index chunk, TensorReader& reader, std::byte* buffer) {
    const Range bytes = bytesOfChunk(m_span, m_chunkBytes, chunk);
    const auto at = [&](Index offset) { return buffer + (offset - bytes.begin); };

    Index filled = bytes.begin;
    auto segment =
        std::ranges::partition_point(m_segments, [&](const Segment& s) { return s.bytes.end <= bytes.begin; });
    for (; segment != m_segments.end() && segment->bytes.begin < bytes.end; ++segment) {
        const Range wanted = intersect(segment->bytes, bytes);
        std::fill(at(filled), at(wanted.begin), std::byte{0});
        produce(*segment, wanted, reader, at(wanted.begin));
        filled = wanted.end;
    }
    std::fill(at(filled), at(bytes.end), std::byte{0});

    const auto extentOf = [this](std::int32_t record) {
        return Range{m_file.records[record].offset, m_file.records[record].offset + m_file.records[record].bytes};
    };
    std::vector<PartialCrc> crcs;
    auto record =
        std::ranges::partition_point(m_checksummed, [&](std::int32_t r) { return extentOf(r).end <= bytes.begin; });
    for (; record != m_checksummed.end() && extentOf(*record).begin < bytes.end; ++record) {
        const Range part = intersect(extentOf(*record), bytes);
        crcs.push_back({*record, crc32Of(std::span(at(part.begin), part.size())), part.size()});
    }

    m_stream->write(bytes.begin, std::span(buffer, bytes.size()));
    finishChunk(chunk, std::move(crcs));
    return bytes.size();
}

void OutputWriter::finishChunk(Index chunk, std::vector<PartialCrc> crcs) {
    const std::scoped_lock lock(m_mutex);
    m_early.emplace(chunk, std::move(crcs));
    for (; !m_early.empty() && m_early.begin()->first == m_nextChunk; ++m_nextChunk, m_early.erase(m_early.begin())) {
        for (const PartialCrc& part : m_early.begin()->second) {
            if (m_crcs.empty() || m_crcs.back().record != part.record)
                m_crcs.push_back({part.record});
            PartialCrc& joined = m_crcs.back();
            joined = {part.record, combineCrc32(joined.crc, part.crc, part.bytes), joined.bytes + part.bytes};
            m_recordCrcs[part.record] = joined.crc;
        }
    }
    for (; !m_openFields.empty() && dueAt(m_openFields.back()) <= m_nextChunk * m_chunkBytes; m_openFields.pop_back())
        writeField(*m_stream, m_openFields.back(), m_recordCrcs);
    if (m_nextChunk == chunksOf(m_span, m_chunkBytes)) {
        if (writesEntireFile())
            checkCopies(m_plan.target().images[m_span.file], m_recordCrcs);
        m_stream->close(m_sync);
    } else if (const Index dirty = (m_nextChunk - m_flushedChunks) * m_chunkBytes; m_sync && dirty >= flushBytes) {
        const Index begin = m_span.bytes.begin + std::exchange(m_flushedChunks, m_nextChunk) * m_chunkBytes;
        m_stream->startFlush(begin, dirty);
    }
}

} // namespace shardscope
