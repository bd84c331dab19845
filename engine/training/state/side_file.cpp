#include "engine/training/state/side_file.h"

#include "engine/containers/crc32.h"
#include "engine/containers/safetensors_file.h"
#include "engine/formats/deepspeed/names.h"

#include <ATen/ops/empty.h>

namespace shardscope::training {
namespace {

constexpr auto version = "1";

std::span<std::byte> bytesIn(const at::Tensor& tensor) {
    return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

} // namespace

DType dtypeOf(const at::Tensor& tensor) {
    const std::optional<DType> dtype = dtypeNamed(c10::getDtypeNames(tensor.scalar_type()).first);
    if (!dtype)
        refuse("tensors of type {} cannot be saved", c10::toString(tensor.scalar_type()));
    return *dtype;
}

fs::path SideFile::pathIn(const fs::path& tagFolder, int rank) {
    return tagFolder / deepspeed::sideFileName(rank);
}

void SideFile::write(const fs::path& path, const std::vector<NamedTensor>& tensors, const Json& values) {
    std::vector<SafetensorsEntry> entries;
    Json::Array checksums;
    for (const auto& [name, tensor] : tensors) {
        entries.push_back({name, dtypeOf(tensor), tensor.sizes().vec()});
        checksums.emplace_back(Json::Array{name, crc32Of(bytesIn(tensor))});
    }
    const std::string header = safetensorsHeader(
        entries, {{"shardscope_version", version}, {"state", toText(values)}, {"crc32", toText(checksums)}});
    FileHandle file = FileHandle::openToWrite(path);
    file.writeAt(0, header);
    Index end = std::ssize(header);
    for (const auto& [name, tensor] : tensors) {
        file.writeAt(end, bytesIn(tensor));
        end += static_cast<Index>(tensor.nbytes());
    }
    file.sync();
    file.close();
}

SideFile::SideFile(const fs::path& path) : m_file(Location(path).open()) {
    try {
        const SafetensorsFile header = readSafetensors(ByteSource(*m_file));
        std::unordered_map<std::string, std::string> metadata(header.metadata.begin(), header.metadata.end());
        if (metadata["shardscope_version"] != version)
            refuse("it has version '{}', and this program reads version {}", metadata["shardscope_version"], version);
        m_values = parseJson(metadata["state"], "its state");
        for (std::size_t at = 0; at < header.entries.size(); ++at)
            if (const SafetensorsEntry& entry = header.entries[at]; entry.dtype == DType::F32)
                m_entries[entry.name] = {header.records[at].offset, elementsOf(entry.shape)};
        const Json checksums = parseJson(metadata["crc32"], "its checksums");
        for (const Json& pair : checksums.array())
            if (const auto entry = m_entries.find(pair.array().at(0).string()); entry != m_entries.end())
                entry->second.crc = pair.array().at(1).integer();
    } catch (const std::exception& error) {
        refuse("cannot use {}: {}", path.string(), error.what());
    }
}

at::Tensor SideFile::read(const std::string& name) const {
    const auto entry = m_entries.find(name);
    if (entry == m_entries.end())
        return {};
    at::Tensor values = at::empty({entry->second.elements});
    m_file->read(entry->second.offset, bytesIn(values));
    if (crc32Of(bytesIn(values)) != entry->second.crc)
        fail("{} is damaged: the checksum of {} differs", m_file->location().string(), name);
    return values;
}

} // namespace shardscope::training
