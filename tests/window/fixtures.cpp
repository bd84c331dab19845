#include "tests/window/fixtures.h"

#include "engine/support/fields.h"

#include <bit>
#include <cstring>

namespace shardscope::testing {

std::string storedBytes(const fs::path& safetensors, const std::string& tensor) {
    const std::string content = readFile(safetensors);
    std::uint64_t headerSize = 0;
    std::memcpy(&headerSize, content.data(), sizeof headerSize);
    const auto offsets =
        fromJson<std::vector<std::size_t>>(parseJson(content.substr(8, headerSize), "header")[tensor]["data_offsets"]);
    return content.substr(8 + headerSize + offsets.at(0), offsets.at(1) - offsets.at(0));
}

Spot findValue(const fs::path& checkpoint, std::string_view caseName, const std::string& tensor, Index element) {
    const std::string bytes =
        storedBytes(checkpointCase(caseName).replace_filename("expected.safetensors"), tensor).substr(4 * element, 4);
    std::vector<Spot> spots;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(checkpoint)) {
        const std::string content = entry.is_regular_file() ? readFile(entry.path()) : std::string();
        for (std::size_t at = content.find(bytes); at != std::string::npos; at = content.find(bytes, at + 1))
            spots.push_back({entry.path(), static_cast<Index>(at)});
    }
    if (spots.size() != 1)
        fail("element {} of {} occurs {} times", element, tensor, spots.size());
    std::memcpy(&spots[0].value, bytes.data(), 4);
    return spots[0];
}

void overwrite(const Spot& spot, float value) {
    FileHandle::openToWrite(spot.file).writeAt(spot.offset, std::as_bytes(std::span(&value, 1)));
}

Index writeZeros(const fs::path& safetensors, const std::vector<Index>& shape) {
    Index bytes = 4;
    for (const Index size : shape)
        bytes *= size;
    std::string header =
        fmt::format(R"({{"w":{{"dtype":"F32","shape":{},"data_offsets":[0,{}]}}}})", toText(toJson(shape)), bytes);
    header.resize(roundUp(std::ssize(header), 8), ' ');
    const auto size = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
    replaceFile(safetensors, std::string(size.data(), size.size()) + header);
    fs::resize_file(safetensors, 8 + header.size() + bytes);
    return 8 + std::ssize(header);
}

} // namespace shardscope::testing
