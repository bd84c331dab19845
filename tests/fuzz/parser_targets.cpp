#include "engine/containers/crc32.h"
#include "engine/containers/pickle.h"
#include "engine/containers/safetensors_file.h"
#include "engine/containers/torch_file.h"
#include "engine/containers/zip.h"
#include "engine/messages/events.h"
#include "engine/messages/frame.h"
#include "engine/messages/tensor.h"
#include "engine/runs/watch/tensorboard.h"
#include "tests/fuzz/targets.h"

namespace shardscope::fuzz {
namespace {

std::vector<std::string> torchFiles() {
    std::vector<std::string> files;
    for (const char* name : {"zero2-fp16-dp4/checkpoint/global_step3/zero_pp_rank_3_mp_rank_00_optim_states.pt",
                             "zero3-bf16-dp3/checkpoint/global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt",
                             "3d-bf16-tp2-pp2-dp2/checkpoint/global_step3/layer_05-model_00-model_states.pt",
                             "universal-from-3d/checkpoint/global_step3_universal/zero/1.input_layernorm.bias/step.pt"})
        files.push_back(readFile(seedPath("checkpoints") / name));
    return files;
}

/// The old form of torch.save has these bytes before the pickle.
std::string legacyPreamble() {
    using namespace std::string_literals;
    return "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03."s +
           py::writePickle(py::makeDict({{"little_endian", true}}));
}

void checkRecords(const std::vector<Record>& records, std::string_view file) {
    for (const Record& record : records)
        promise(record.offset >= 0 && record.bytes >= 0 && record.bytes <= std::ssize(file) - record.offset,
                "records lie inside the file");
}

void parseAnyPickle(std::string_view input) {
    // The first reading recognises storages and tensors, whose data this file then turns out to lack.
    try {
        readTorchFile(ByteSource(legacyPreamble().append(input) + "]."));
    } catch (const Error&) {
    }
    const py::Value root = py::parsePickle(input);
    toText(py::describe(root));
    const std::string written = py::writePickle(root);
    std::string_view rest = written;
    py::parsePickle(rest);
    promise(rest.empty(), "a pickle that we wrote ends at its end");
}

std::vector<std::string> pickleSeeds() {
    std::vector<std::string> seeds{readFile(seedPath("checkpoints/dcp-fsdp2-dp3/checkpoint/.metadata"))};
    for (const std::string& file : torchFiles())
        seeds.push_back(pickleIn(file));
    return seeds;
}

void parseZip(std::string_view input) {
    checkRecords(readTorchFile(ByteSource(input)).records, input);
}

void parseSafetensors(std::string_view input) {
    const SafetensorsFile file = readSafetensors(ByteSource(input));
    checkRecords(file.records, input);
    for (std::size_t i = 0; i < file.entries.size(); ++i)
        promise(bytesOf(file.entries[i].dtype, elementsOf(file.entries[i].shape)) == file.records[i].bytes,
                "a tensor fills its record");
    safetensorsHeader(file.entries, file.metadata);
}

std::vector<std::string> safetensorsSeeds() {
    return {readFile(seedPath("checkpoints/dcp-fsdp2-dp3/expected.safetensors")),
            safetensorsHeader({{"w", DType::BF16, {2, 3}}, {"n", DType::I64, {}}, {"e", DType::F4, {0}}},
                              {{"format", "pt"}}) +
                std::string(20, '\1')};
}

void parseEventLines(std::string_view input) {
    ParsedEvents parsed;
    try {
        parsed = parseEvents(input);
    } catch (const Error&) {
        promise(false, "parseEvents() does not throw");
    }
    promise(parsed.consumedBytes <= std::ssize(input), "no more is consumed than was given");
    for (const Event& event : parsed.events)
        promise(parseEvents(formatEvent(event)).events.size() == 1,
                "an event that was read can be written and read again");
}

template <std::size_t... I>
std::vector<std::string> oneEventOfEach(std::index_sequence<I...>) {
    return {formatEvent({2, 1.5, EventBody(std::in_place_index<I>)})...};
}

std::vector<std::string> eventSeeds() {
    std::vector<std::string> seeds = oneEventOfEach(std::make_index_sequence<std::variant_size_v<EventBody>>());
    seeds.push_back(formatEvent({.body = ExpertEvent{3, {{1, 2}, {3, 4}}, 0.5}}) +
                    formatEvent({.body = LogEvent{.message = "é\n"}}));
    return seeds;
}

template <class... Requests>
void decodeRequest(const Frame& frame) {
    const auto decode = [&]<class Request>(const Request&) {
        if (frame.operation == Request::operation)
            toJson(fromJson<Request>(frame.body));
    };
    (decode(Requests()), ...);
}

void parseFrames(std::string_view input) {
    const auto framesIn = [input](std::size_t portion) {
        std::vector<Frame> frames;
        FrameParser parser([&](Frame frame) { frames.push_back(std::move(frame)); }, [](const std::string&) {}, 2048);
        for (std::size_t at = 0; at < input.size(); at += portion)
            parser.feed(input.substr(at, portion));
        return frames;
    };
    const std::vector<Frame> frames = framesIn(input.size());
    promise(framesIn(7).size() == frames.size(), "frames do not depend on how the bytes arrive");
    for (const Frame& frame : frames) {
        promise(std::ranges::count(encodeFrame(frame), '\n') == 1, "a frame is one line");
        decodeRequest<ReshapeRequest, DoctorRequest, TileRequest>(frame);
    }
}

std::vector<std::string> frameSeeds() {
    return {encodeFrame({FrameType::Request, 1, "reshape", toJson(ReshapeRequest{.source = {"a", {"b"}}, .dp = 3})}),
            encodeFrame({FrameType::Request, 2, "doctor", toJson(DoctorRequest{{{"a"}, {"b"}}})}) +
                encodeFrame({FrameType::Cancel, 2}),
            encodeFrame({FrameType::Request, 3, "tile", toJson(TileRequest{.position = {1, 2}})}),
            encodeFrame({FrameType::Error, 3, "", toJson(ErrorBody{1, "no"})})};
}

void parseTensorBoardRecords(std::string_view input) {
    promise(parseTensorBoard(input).consumedBytes <= std::ssize(input), "no more is consumed than was given");
    // The fuzzer cannot guess a checksum, so the input is also framed as one message.
    const std::string record = tensorBoardRecord(input);
    const ParsedScalars parsed = parseTensorBoard(record);
    promise(parsed.consumedBytes == std::ssize(record), "a complete record is consumed");
    if (parsed.scalars.empty())
        refuse("the message has no scalar");
}

std::vector<std::string> tensorBoardSeeds() {
    using namespace std::string_literals;
    const std::string simpleValue = "\x10\x07\x2a\x0a\x0a\x08\x0a\x01x\x15\0\0\x80\x3f"s;
    const std::string tensorOfOneFloat = "\x10\x07\x2a\x0f\x0a\x0d\x0a\x01x\x42\x08\x08\x01\x2a\x04\0\0\x80\x3f"s;
    return {simpleValue, tensorOfOneFloat, tensorBoardRecord(simpleValue) + tensorBoardRecord(tensorOfOneFloat)};
}

std::string contentOf(std::string_view archive, const zip::Entry& entry) {
    return std::string(archive.substr(zip::locate(ByteSource(archive), {&entry, 1}).front().dataOffset, entry.bytes));
}

} // namespace

std::vector<Target> parserTargets() {
    return {{"pickle", parseAnyPickle, pickleSeeds},
            {"zip", parseZip, torchFiles},
            {"safetensors", parseSafetensors, safetensorsSeeds},
            {"events", parseEventLines, eventSeeds},
            {"frames", parseFrames, frameSeeds},
            {"tensorboard", parseTensorBoardRecords, tensorBoardSeeds}};
}

std::string pickleIn(std::string_view archive) {
    return contentOf(archive, zip::readDirectory(ByteSource(archive)).front());
}

std::string withPickle(std::string_view archive, std::string_view pickle) {
    std::vector<zip::Entry> entries = zip::readDirectory(ByteSource(archive));
    std::string bytes;
    for (zip::Entry& entry : entries) {
        const std::string content = bytes.empty() ? std::string(pickle) : contentOf(archive, entry);
        entry = {entry.name, false, crc32Of(std::as_bytes(std::span(content))), std::ssize(content), std::ssize(bytes)};
        bytes += zip::localHeader(entry, 0) + content;
    }
    return bytes + zip::centralDirectory(entries, std::ssize(bytes)).bytes;
}

} // namespace shardscope::fuzz
