// This checks that a data file holds what its name and data.dtype say. Any bytes would train, so nothing later can.

#include "engine/runs/config/config_document.h"
#include "engine/runs/config/example_file.h"
#include "engine/runs/launch/preflight.h"
#include "engine/support/text.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace shardscope {
namespace {

constexpr Index sampleBlocks = 32;
constexpr Index blockBytes = 1 << 16;
constexpr std::string_view numpyMagic = "\x93NUMPY";
constexpr auto tokenizeAdvice = "Give a pretrained model whose folder has its tokenizer, or tokenize the text into a "
                                ".bin or .npy file. If the model's "
                                "tokens are bytes, set data.dtype to uint8.";

struct Fault {
    std::string message;
    std::string advice;
};

std::string extensionOf(const fs::path& path) {
    return lowerCase(path.extension().string());
}

bool isText(const fs::path& path) {
    return dataKindOf(path) != DataKind::Ids;
}

/// Takes blocks from the first to the last, and so all of a small file.
std::string sampleOf(const FileHandle& file, Index size) {
    const Index blocks = ceilDiv(size, blockBytes);
    const Index taken = std::min(blocks, sampleBlocks);
    std::string sample;
    for (Index at = 0; at < taken; ++at) {
        const Index begin = at * (blocks - 1) / std::max<Index>(1, taken - 1) * blockBytes;
        sample += file.readAt(begin, std::min(blockBytes, size - begin));
    }
    return sample;
}

/// Text has hardly any control characters besides its layout. Archives, UTF-16 and numbers are full of them.
bool readsAsText(std::string_view bytes) {
    const auto fewControls = [](std::string_view part) {
        const auto isControl = [](unsigned char c) { return c < ' ' && (c < '\a' || c > '\r') && c != '\x1b'; };
        return 100 * std::ranges::count_if(part, isControl) <= std::max<Index>(std::ssize(part), 100);
    };
    constexpr std::size_t header = 16;
    constexpr std::size_t window = 4096;
    for (std::size_t at = 0; at < bytes.size(); at += window)
        if (!fewControls(bytes.substr(at, window)))
            return false;
    // Chinese and Japanese can be without any in UTF-16, which leaves its byte-order mark.
    return fewControls(bytes.substr(0, header)) && !bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF");
}

/// Returns the largest of the ids in even places, and of those in odd places.
std::array<std::uint64_t, 2> largestIds(std::string_view bytes, std::size_t width) {
    std::array<std::uint64_t, 2> largest{};
    for (std::size_t place = 0; place < bytes.size() / width; ++place) {
        std::uint64_t id = 0;
        std::memcpy(&id, bytes.data() + place * width, width);
        largest[place % 2] = std::max(largest[place % 2], id);
    }
    return largest;
}

/// A wide id that is read as two narrow ones gives a number, and then a high half that is zero or nearly so.
bool holdsWiderIds(std::string_view bytes, std::size_t width) {
    const auto [small, large] = std::ranges::minmax(largestIds(bytes, width));
    return width < 8 && bytes.size() >= 16 * width && (small == 0 ? large > 0 : small < 16 && large >= 256);
}

/// The ranks try every example, so this reads only the first ones.
std::optional<Fault> faultForTokenizer(const RunConfig& config, const fs::path& path, std::string_view sample) {
    if (!readsAsText(sample))
        return Fault{"is not plain text", "Unpack it if it is compressed, and convert UTF-16 to UTF-8 with iconv."};
    if (dataKindOf(path) == DataKind::Examples) {
        const ExampleFile file(path, sampleBlocks * blockBytes);
        for (Index at = 0; at < file.size(); ++at)
            file.at(at);
    }
    if (config.model.pretrained.is_absolute() && !hasTokenizer(config.model.pretrained))
        return Fault{"needs a tokenizer, and the model's folder has none", "Copy the tokenizer's files there."};
    return std::nullopt;
}

std::optional<Fault> faultOfText(const RunConfig& config, std::string_view sample) {
    const ModelConfig& model = config.model;
    if (!readsAsText(sample))
        return Fault{"is not plain text, and would be trained on byte by byte",
                     "Unpack it if it is compressed, and convert UTF-16 to UTF-8 with iconv. Files of token ids end in "
                     ".bin or .npy. If its bytes are the tokens, set data.dtype to uint8."};
    if (!model.pretrained.empty() && (model.vocabulary > 256 || hasOwnTokens(model.pretrained)))
        return Fault{"would be read as bytes, which are not the pretrained model's tokens", tokenizeAdvice};
    const auto holdsIds = [](const fs::path& path) { return !path.empty() && !isText(path); };
    if (model.vocabulary > 256 && (holdsIds(config.data.train) || holdsIds(config.data.validation)))
        return Fault{"would be read as bytes, while the other data file holds token ids", tokenizeAdvice};
    return std::nullopt;
}

std::optional<Fault> faultOfIds(std::string_view sample, Index size, std::size_t width) {
    if (sample.starts_with(numpyMagic))
        return Fault{"is a NumPy file, whose header would be read as ids", "Rename it to end in .npy."};
    if (sample.starts_with("PK\3\4") || sample.starts_with("\x1f\x8b\x08"))
        return Fault{"is an archive, as torch.save and gzip write them", "Save the bare ids with numpy.save."};
    if (size % static_cast<Index>(width) != 0)
        return Fault{fmt::format("has {} bytes, which do not divide into {}-byte ids", size, width),
                     "data.dtype gives their type."};
    if (sample.size() >= 256 && readsAsText(sample) && validUtf8(sample).size() < sample.size() + sample.size() / 100)
        return Fault{"holds text, and not token ids", "Rename it to end in .txt, or tokenize it."};
    std::size_t wider = width;
    while (holdsWiderIds(sample, wider))
        wider *= 2;
    if (wider > width)
        return Fault{fmt::format("seems to hold {}-byte ids: read as uint{}, every second one is zero or close to it",
                                 wider, 8 * width),
                     fmt::format("Set data.dtype to uint{}, or save the ids as a .npy file, which records their type.",
                                 8 * wider)};
    return std::nullopt;
}

/// The file has to give `shares` sequences.
std::optional<Fault> faultOf(const RunConfig& config, const fs::path& path, Index shares) {
    const FileHandle file = FileHandle::openToRead(path);
    const Index size = file.stamp().size;
    if (extensionOf(path) == ".npy")
        return file.readAt(0, std::min(size, Index{numpyMagic.size()})) == numpyMagic
                   ? std::nullopt
                   : std::optional(Fault{"is no NumPy file"});
    const std::string sample = sampleOf(file, size);
    const bool text = isText(path);
    if (config.model.family == ModelFamily::External) {
        if (dataKindOf(path) != dataKindOf(config.data.train))
            return Fault{"is another kind of file than data.train", "Both must be text, examples or token ids."};
        if (text)
            return faultForTokenizer(config, path, sample);
    }
    const int width = text ? 1 : config.data.tokenBytes;
    if (config.data.tokenBytes > 1)
        if (auto fault = text ? faultOfText(config, sample) : faultOfIds(sample, size, width))
            return fault;
    if (const Index needed = shares * (config.data.sequenceLength + 1); size / width < needed)
        return Fault{fmt::format("has {}, and sequences of {} need at least {}{}", counted(size / width, "token"),
                                 config.data.sequenceLength, formatCount(needed),
                                 shares > 1 ? ", as a twentieth is held out for validation" : "")};
    if (const std::uint64_t id = std::ranges::max(largestIds(sample, width));
        std::cmp_greater_equal(id, config.model.vocabulary))
        return Fault{fmt::format("holds the token {}, beyond the vocabulary of {}", id, config.model.vocabulary),
                     text ? "Text is read as bytes, so vocab_size should be 256." : "Check vocab_size and data.dtype."};
    return std::nullopt;
}

Finding badData(std::string_view key, std::string_view message, std::string advice = {}) {
    return {.code = "bad_data",
            .message = fmt::format("{}: {}", key, message),
            .advice = std::move(advice),
            .key = std::string(key)};
}

void checkDataFile(const RunConfig& config, std::string_view key, const fs::path& path, Index shares,
                   std::vector<Finding>& findings) try {
    if (const std::optional<Fault> fault = path.empty() ? std::nullopt : faultOf(config, path, shares))
        findings.push_back(badData(key, fmt::format("{} {}", path.filename().string(), fault->message), fault->advice));
} catch (const Error& error) {
    findings.push_back(badData(key, error.what()));
}

} // namespace

void checkData(const RunConfig& config, std::vector<Finding>& findings) {
    checkDataFile(config, "data.train", config.data.train, config.data.validation.empty() ? 20 : 1, findings);
    checkDataFile(config, "data.validation", config.data.validation, 1, findings);
}

void checkResumedData(const RunConfig& config, const fs::path& checkpoint, const fs::path& trainedOn,
                      std::vector<Finding>& findings) {
    if (!isText(config.data.train) || config.data.tokenBytes == 1)
        return;
    const bool hadIds = !trainedOn.empty() && !isText(trainedOn) && config.model.vocabulary > 256;
    if (hadIds || hasOwnTokens(checkpoint) || hasOwnTokens(checkpoint.parent_path()))
        findings.push_back(
            badData("data.train",
                    config.data.train.filename().string() +
                        " would be read as bytes, which are not the tokens that the checkpoint was trained on",
                    tokenizeAdvice));
}

} // namespace shardscope
