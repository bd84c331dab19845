#include "engine/runs/watch/tensorboard.h"

#include <isa-l/crc.h>

#include <bit>
#include <cstring>

namespace shardscope {
namespace {

enum class Wire : std::uint8_t { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };

// Field numbers of tensorboard/compat/proto/{event,summary,tensor}.proto.
namespace field {
constexpr unsigned wallTime = 1, step = 2, fileVersion = 3, summary = 5, sessionLog = 7;
constexpr unsigned summaryValue = 1, sessionStatus = 1;
constexpr unsigned tag = 1, simpleValue = 2, tensor = 8;
constexpr unsigned dtype = 1, tensorContent = 4, doubleValues = 6; // 5 holds floats.
} // namespace field

constexpr std::size_t headerBytes = 12;
constexpr std::size_t footerBytes = 4;

template <class T>
T load(std::string_view bytes) {
    T value;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
}

template <class T>
std::string store(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::uint32_t maskedCrc(std::string_view bytes) {
    auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
    return std::rotr(~::crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U), 15) + 0xa282ead8U;
}

/// Walks the fields of one message, and stops at the first that is malformed.
class Fields {
public:
    explicit Fields(std::string_view message) : m_rest(message) {}

    bool next() {
        std::uint64_t key = 0;
        if (!readVarint(key))
            return false;
        number = key >> 3;
        bytes = {};
        integer = 0;
        switch (static_cast<Wire>(key & 7)) {
        case Wire::Varint:
            return readVarint(integer);
        case Wire::Fixed64:
            return take(8);
        case Wire::Fixed32:
            return take(4);
        case Wire::Bytes:
            return readVarint(integer) && take(integer);
        }
        return false;
    }

    std::uint64_t number = 0;
    std::uint64_t integer = 0;
    std::string_view bytes;

private:
    bool readVarint(std::uint64_t& value) {
        for (int shift = 0; shift < 64 && !m_rest.empty(); shift += 7) {
            const auto byte = static_cast<std::uint8_t>(m_rest.front());
            m_rest.remove_prefix(1);
            value |= std::uint64_t{byte & 0x7FU} << shift;
            if (byte < 0x80)
                return true;
        }
        return false;
    }

    bool take(std::uint64_t count) {
        if (count > m_rest.size())
            return false;
        bytes = m_rest.substr(0, count);
        m_rest.remove_prefix(count);
        return true;
    }

    std::string_view m_rest;
};

/// TensorFlow 2 writes a scalar as a tensor of one float (type 1) or double (type 2).
std::optional<double> scalarOfTensor(std::string_view tensor) {
    std::uint64_t dtype = 0;
    std::string data;
    for (Fields fields(tensor); fields.next();) {
        if (fields.number == field::dtype)
            dtype = fields.integer;
        else if (fields.number >= field::tensorContent && fields.number <= field::doubleValues)
            data += fields.bytes.substr(0, 16);
    }
    if (dtype == 1 && data.size() == 4)
        return load<float>(data);
    return dtype == 2 && data.size() == 8 ? std::optional(load<double>(data)) : std::nullopt;
}

void readValue(std::string_view message, Index step, std::vector<Scalar>& scalars) {
    std::string_view tag;
    std::optional<double> value;
    for (Fields fields(message); fields.next();) {
        if (fields.number == field::tag)
            tag = fields.bytes;
        else if (fields.number == field::simpleValue && fields.bytes.size() == 4)
            value = load<float>(fields.bytes);
        else if (fields.number == field::tensor)
            value = scalarOfTensor(fields.bytes);
    }
    if (value && !tag.empty())
        scalars.push_back({std::string(tag), step, *value});
}

void readEvent(std::string_view message, std::vector<Scalar>& scalars) {
    std::uint64_t step = 0;
    std::string_view summary;
    for (Fields fields(message); fields.next();) {
        if (fields.number == field::step)
            step = fields.integer;
        else if (fields.number == field::summary)
            summary = fields.bytes;
    }
    if (step >> 52 == 0)
        for (Fields values(summary); values.next();)
            if (values.number == field::summaryValue)
                readValue(values.bytes, static_cast<Index>(step), scalars);
}

std::string varint(std::uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7)
        bytes += static_cast<char>(value | 0x80);
    return bytes + static_cast<char>(value);
}

std::string encode(unsigned number, Wire wire, const std::string& bytes) {
    return varint(number << 3 | static_cast<unsigned>(wire)) + (wire == Wire::Bytes ? varint(bytes.size()) : "") +
           bytes;
}

std::string record(double time, Index step, unsigned number, const std::string& content) {
    const std::string event = encode(field::wallTime, Wire::Fixed64, store(time)) +
                              encode(field::step, Wire::Varint, varint(static_cast<std::uint64_t>(step))) +
                              encode(number, Wire::Bytes, content);
    const std::string length = store<std::uint64_t>(event.size());
    return length + store(maskedCrc(length)) + event + store(maskedCrc(event));
}

FileHandle createEventFile(const fs::path& folder, const Attempt& attempt) {
    fs::create_directories(folder);
    return FileHandle::openToWrite(
        folder / fmt::format("events.out.tfevents.{:.0f}.{}.{}", secondsSinceEpoch(), hostName(), attempt.number));
}

} // namespace

ParsedScalars parseTensorBoard(std::string_view bytes) {
    ParsedScalars parsed;
    while (bytes.size() >= headerBytes) {
        const auto length = load<std::uint64_t>(bytes);
        parsed.lost = length >> 31 != 0 || load<std::uint32_t>(bytes.substr(8)) != maskedCrc(bytes.substr(0, 8));
        if (parsed.lost)
            break;
        const std::size_t size = headerBytes + length + footerBytes;
        if (bytes.size() < size) {
            parsed.nextRecordBytes = static_cast<Index>(size);
            break;
        }
        const std::string_view event = bytes.substr(headerBytes, length);
        if (load<std::uint32_t>(bytes.substr(headerBytes + length)) == maskedCrc(event))
            readEvent(event, parsed.scalars);
        else
            ++parsed.damagedRecords;
        bytes.remove_prefix(size);
        parsed.consumedBytes += static_cast<Index>(size);
    }
    return parsed;
}

TensorBoardWriter::TensorBoardWriter(const fs::path& folder, const Attempt& attempt)
    : m_file(createEventFile(folder, attempt)) {
    const std::string started = encode(field::sessionStatus, Wire::Varint, varint(1));
    append(record(secondsSinceEpoch(), 0, field::fileVersion, "brain.Event:2") +
           record(secondsSinceEpoch(), attempt.resumeStep + 1, field::sessionLog, started));
}

void TensorBoardWriter::write(const std::vector<Event>& events) {
    std::string records;
    for (const Event& event : events) {
        std::string summary;
        const auto add = [&](const char* tag, std::optional<double> value) {
            if (value)
                summary += encode(field::summaryValue, Wire::Bytes,
                                  encode(field::tag, Wire::Bytes, tag) +
                                      encode(field::simpleValue, Wire::Fixed32, store(static_cast<float>(*value))));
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
            records += record(event.time, std::visit([](const auto& body) { return body.step; }, event.body),
                              field::summary, summary);
    }
    append(records);
}

void TensorBoardWriter::append(std::string_view records) {
    m_file.writeAt(m_size, records);
    m_size += std::ssize(records);
}

} // namespace shardscope
