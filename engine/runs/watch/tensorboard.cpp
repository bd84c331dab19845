#include "engine/runs/watch/tensorboard.h"

#include "engine/containers/byte_source.h"

#include <isa-l/crc.h>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include <bit>

namespace shardscope {
namespace {

using Wire = protozero::pbf_wire_type;
using protozero::tag_and_type;

// These are the field numbers of tensorboard/compat/proto/{event,summary,tensor}.proto.
namespace field {
constexpr unsigned wallTime = 1, step = 2, fileVersion = 3, summary = 5, sessionLog = 7;
constexpr unsigned summaryValue = 1, sessionStatus = 1;
constexpr unsigned tag = 1, simpleValue = 2, tensor = 8;
constexpr unsigned dtype = 1, tensorContent = 4, floatValues = 5, doubleValues = 6;
} // namespace field

constexpr std::size_t headerBytes = 12;
constexpr std::size_t footerBytes = 4;

std::uint32_t maskedCrc(std::string_view bytes) {
    auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
    return std::rotr(~::crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U), 15) + 0xa282ead8U;
}

/// TensorFlow 2 writes a scalar as a tensor of one float (type 1) or double (type 2).
std::optional<double> scalarOfTensor(protozero::pbf_reader tensor) {
    std::uint64_t dtype = 0;
    std::string data;
    while (tensor.next()) {
        switch (tensor.tag_and_type()) {
        case tag_and_type(field::dtype, Wire::varint):
            dtype = tensor.get_uint64();
            break;
        case tag_and_type(field::tensorContent, Wire::length_delimited):
        case tag_and_type(field::floatValues, Wire::length_delimited):
        case tag_and_type(field::doubleValues, Wire::length_delimited): {
            const protozero::data_view values = tensor.get_view();
            data.append(values.data(), std::min<std::size_t>(values.size(), 16));
            break;
        }
        case tag_and_type(field::floatValues, Wire::fixed32):
            appendLittle<std::uint32_t>(data, tensor.get_fixed32());
            break;
        case tag_and_type(field::doubleValues, Wire::fixed64):
            appendLittle<std::uint64_t>(data, tensor.get_fixed64());
            break;
        default:
            tensor.skip();
        }
    }
    if (dtype == 1 && data.size() == 4)
        return loadLittle<float>(data, 0);
    return dtype == 2 && data.size() == 8 ? std::optional(loadLittle<double>(data, 0)) : std::nullopt;
}

void readValue(protozero::pbf_reader message, Index step, double time, std::vector<Scalar>& scalars) {
    std::string tag;
    std::optional<double> value;
    while (message.next()) {
        if (message.tag_and_type() == tag_and_type(field::tag, Wire::length_delimited))
            tag = message.get_string();
        else if (message.tag_and_type() == tag_and_type(field::simpleValue, Wire::fixed32))
            value = message.get_float();
        else if (message.tag_and_type() == tag_and_type(field::tensor, Wire::length_delimited))
            value = scalarOfTensor(message.get_message());
        else
            message.skip();
    }
    if (value && !tag.empty())
        scalars.push_back({std::move(tag), step, *value, time});
}

/// The result is false if the message is malformed.
bool readEvent(std::string_view bytes, std::vector<Scalar>& scalars) try {
    std::uint64_t step = 0;
    double time = 0;
    protozero::pbf_reader summary;
    for (protozero::pbf_reader event(bytes.data(), bytes.size()); event.next();) {
        if (event.tag_and_type() == tag_and_type(field::step, Wire::varint))
            step = event.get_uint64();
        else if (event.tag_and_type() == tag_and_type(field::wallTime, Wire::fixed64))
            time = event.get_double();
        else if (event.tag_and_type() == tag_and_type(field::summary, Wire::length_delimited))
            summary = event.get_message();
        else
            event.skip();
    }
    while (step >> 52 == 0 && summary.next(field::summaryValue, Wire::length_delimited))
        readValue(summary.get_message(), static_cast<Index>(step), time, scalars);
    return true;
} catch (const protozero::exception&) {
    return false;
}

std::string eventRecord(double time, Index step, unsigned number, const std::string& content) {
    std::string event;
    protozero::pbf_writer writer(event);
    writer.add_double(field::wallTime, time);
    writer.add_int64(field::step, step);
    writer.add_bytes(number, content);
    return tensorBoardRecord(event);
}

FileHandle createEventFile(const fs::path& folder, const Attempt& attempt) {
    fs::create_directories(folder);
    return FileHandle::openToWrite(
        folder / fmt::format("events.out.tfevents.{:.0f}.{}.{}", secondsSinceEpoch(), hostName(), attempt.number));
}

} // namespace

std::string tensorBoardRecord(std::string_view event) {
    std::string record;
    appendLittle<std::uint64_t>(record, event.size());
    appendLittle<std::uint32_t>(record, maskedCrc(record));
    appendLittle<std::uint32_t>(record.append(event), maskedCrc(event));
    return record;
}

ParsedScalars parseTensorBoard(std::string_view bytes) {
    ParsedScalars parsed;
    while (bytes.size() >= headerBytes) {
        const auto length = loadLittle<std::uint64_t>(bytes, 0);
        parsed.lost = length >> 31 != 0 || loadLittle<std::uint32_t>(bytes, 8) != maskedCrc(bytes.substr(0, 8));
        if (parsed.lost)
            break;
        const std::size_t size = headerBytes + length + footerBytes;
        if (bytes.size() < size) {
            parsed.nextRecordBytes = static_cast<Index>(size);
            break;
        }
        const std::string_view event = bytes.substr(headerBytes, length);
        if (loadLittle<std::uint32_t>(bytes, headerBytes + length) != maskedCrc(event) ||
            !readEvent(event, parsed.scalars))
            ++parsed.damagedRecords;
        bytes.remove_prefix(size);
        parsed.consumedBytes += static_cast<Index>(size);
    }
    return parsed;
}

TensorBoardWriter::TensorBoardWriter(const fs::path& folder, const Attempt& attempt)
    : m_file(createEventFile(folder, attempt)) {
    std::string started;
    protozero::pbf_writer(started).add_enum(field::sessionStatus, 1);
    m_file.writeAt(0, eventRecord(secondsSinceEpoch(), 0, field::fileVersion, "brain.Event:2") +
                          eventRecord(secondsSinceEpoch(), attempt.resumeStep + 1, field::sessionLog, started));
}

void TensorBoardWriter::write(const std::vector<Event>& events) {
    std::string records;
    for (const Event& event : events) {
        std::string summary;
        protozero::pbf_writer values(summary);
        const auto add = [&](const char* tag, std::optional<double> value) {
            if (!value)
                return;
            protozero::pbf_writer entry(values, field::summaryValue);
            entry.add_string(field::tag, tag);
            entry.add_float(field::simpleValue, static_cast<float>(*value));
        };
        if (const auto* step = std::get_if<StepEvent>(&event.body)) {
            add("train/loss", step->loss);
            add("train/learning_rate", step->lr);
            add("train/grad_norm", step->gradNorm);
            add("train/loss_scale", step->lossScale);
            add("train/step_seconds", step->seconds);
            add("train/bytes_sent", static_cast<double>(step->bytesSent));
        } else if (const auto* validation = std::get_if<ValidationEvent>(&event.body)) {
            add("eval/loss", validation->loss);
        } else if (const auto* compression = std::get_if<CompressionEvent>(&event.body)) {
            add("compression/cosine", compression->cosine);
        }
        if (!summary.empty())
            records += eventRecord(event.time, std::visit([](const auto& body) { return body.step; }, event.body),
                                   field::summary, summary);
    }
    m_file.writeAt(m_file.stamp().size, records);
}

} // namespace shardscope
