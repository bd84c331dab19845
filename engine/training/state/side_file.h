#pragma once

// What DeepSpeed's format has no place for, because it differs by rank: one safetensors file per rank in the tag
// folder, with its other values as JSON in the metadata.

#include "engine/shapes/dtype.h"
#include "engine/storage/location.h"
#include "engine/support/file.h"
#include "engine/support/json.h"
#include "engine/training/state/model_parts.h"

#include <unordered_map>

namespace shardscope::training {

DType dtypeOf(const at::Tensor& tensor);

class SideFile {
public:
    static fs::path pathIn(const fs::path& tagFolder, int rank);
    /// The tensors are contiguous and on the CPU.
    static void write(const fs::path& path, const std::vector<NamedTensor>& tensors, const Json& values);

    explicit SideFile(const fs::path& path);
    const Json& values() const { return m_values; }
    /// Returns a flattened fp32 tensor, which is undefined if there is none. Refuses one whose checksum differs.
    at::Tensor read(const std::string& name) const;

private:
    struct Entry {
        Index offset = 0;
        Index elements = 0;
        Index crc = 0;
    };
    std::unique_ptr<Input> m_file;
    Json m_values;
    std::unordered_map<std::string, Entry> m_entries;
};

} // namespace shardscope::training
