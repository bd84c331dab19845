#include "engine/containers/safetensors_file.h"

#include "engine/support/fields.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope {
namespace {

constexpr std::string_view metadataKey = "__metadata__";

std::pair<SafetensorsEntry, Range> entryOf(const std::string& name, const Json& json) try {
    const std::string& type = json["dtype"].string();
    const std::optional<DType> dtype = dtypeNamed(type);
    if (!dtype || safetensorsNameOf(*dtype) != type)
        refuse("the dtype {} is unknown", type);
    auto shape = fromJson<Shape>(json["shape"]);
    const auto offsets = fromJson<Shape>(json["data_offsets"]);
    if (shape.size() > 64 || offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
        checkedMultiply(offsets[1] - offsets[0], 8) != checkedMultiply(elementsOf(shape), bitsOf(*dtype)))
        refuse("{} {} does not fit the bytes {}", type, formatShape(shape), formatShape(offsets));
    return {{name, *dtype, std::move(shape)}, {offsets[0], offsets[1]}};
} catch (const Error& error) {
    refuse("its entry {}: {}", name, error.what());
}

} // namespace

bool startsSafetensors(std::string_view firstBytes) {
    return firstBytes.size() > 8 && firstBytes[8] == '{' && firstBytes.substr(5, 3) == std::string_view("\0\0\0", 3);
}

SafetensorsFile readSafetensors(const ByteSource& source) {
    const auto headerBytes = loadLittle<Index>(source.read(0, 8), 0);
    if (headerBytes < 0 || headerBytes > maxSafetensorsHeaderBytes)
        refuse("its header is over safetensors' limit of {} bytes", formatCount(maxSafetensorsHeaderBytes));
    const Json header = parseJson(source.read(8, headerBytes), "its header");
    SafetensorsFile file;
    std::vector<std::pair<SafetensorsEntry, Range>> entries;
    entries.reserve(header.object().size());
    std::unordered_set<std::string_view> names(header.object().size());
    for (const auto& [name, member] : header.object()) {
        if (!names.insert(name).second)
            refuse("its header lists {} twice", name);
        if (name != metadataKey)
            entries.push_back(entryOf(name, member));
        else if (!member.isNull())
            for (const auto& [key, value] : member.object())
                file.metadata.emplace_back(key, value.string());
    }
    const auto placeOf = [](const auto& entry) { return std::pair(entry.second.begin, entry.second.end); };
    if (!std::ranges::is_sorted(entries, {}, placeOf)) // writers list them in order
        std::ranges::stable_sort(entries, {}, placeOf);
    file.entries.reserve(entries.size());
    const Index start = 8 + headerBytes;
    Index end = 0;
    for (auto& [entry, bytes] : entries) {
        if (bytes.begin != end)
            refuse("its entry {} {}", entry.name, bytes.begin < end ? "overlaps another" : "follows a gap");
        if (bytes.end > source.size() - start)
            refuse("it is cut short: it has {} bytes, and {} ends at byte {}", formatCount(source.size()), entry.name,
                   formatCount(checkedAdd(start, bytes.end)));
        end = bytes.end;
        file.entries.push_back(std::move(entry));
        file.records.push_back({source.base() + start + bytes.begin, bytes.size()});
    }
    if (start + end != source.size())
        refuse("it has {} after its last tensor", counted(source.size() - start - end, "byte"));
    return file;
}

std::string safetensorsHeader(const std::vector<SafetensorsEntry>& entries, const Metadata& metadata) {
    // Each member becomes text at once, because a tree of them all would take ten times the memory.
    std::string text = toText(Json::Object{{std::string(metadataKey), Json::Object(metadata.begin(), metadata.end())}});
    Index offset = 0;
    for (const SafetensorsEntry& entry : entries) {
        if (safetensorsNameOf(entry.dtype).empty() || entry.name == metadataKey || validUtf8(entry.name) != entry.name)
            refuse("safetensors cannot hold a {} tensor named {}; write a .pt file instead", nameOf(entry.dtype),
                   entry.name);
        const Index end = checkedAdd(offset, bytesOf(entry.dtype, elementsOf(entry.shape)));
        const Json::Object member{{"dtype", safetensorsNameOf(entry.dtype)},
                                  {"shape", toJson(entry.shape)},
                                  {"data_offsets", Json::Array{offset, end}}};
        text.back() = ',';
        text.append(toText(Json::Object{{entry.name, member}}), 1);
        offset = end;
    }
    text.resize(roundUp(std::ssize(text) + 8, 64) - 8, ' ');
    if (std::ssize(text) > maxSafetensorsHeaderBytes)
        refuse("{} do not fit in one safetensors header; write a folder of shards instead",
               counted(std::ssize(entries), "tensor"));
    std::string header;
    appendLittle<Index>(header, std::ssize(text));
    return header + text;
}

} // namespace shardscope
