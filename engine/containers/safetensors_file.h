#pragma once

#include "engine/containers/byte_source.h"
#include "engine/containers/python_value.h"
#include "engine/containers/record.h"

namespace shardscope {

inline constexpr Index maxSafetensorsHeaderBytes = 100'000'000;

struct SafetensorsEntry {
    std::string name;
    DType dtype = DType::F32;
    Shape shape;
};

using Metadata = std::vector<std::pair<std::string, std::string>>;

struct SafetensorsFile {
    /// The entries are in the order of their data, and entry i is record i.
    std::vector<SafetensorsEntry> entries;
    std::vector<Record> records;
    Metadata metadata;
};

bool startsSafetensors(std::string_view firstBytes);
/// Reads the header, and checks that its entries tile the data. Errors leave naming the file to the caller.
SafetensorsFile readSafetensors(const ByteSource& source);
/// Returns the length and the header for data in this order, padded to a multiple of 64 bytes.
std::string safetensorsHeader(const std::vector<SafetensorsEntry>& entries, const Metadata& metadata);

} // namespace shardscope
