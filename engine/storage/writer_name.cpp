#include "engine/storage/writer_name.h"

#include "engine/support/text.h"

#include <random>

namespace shardscope {

/// The random part tells apart containers that share a host name and number their processes alike.
std::string newWriterName() {
    const ProcessId process = currentProcess();
    return fmt::format("{}+{}+{}+{:08x}", process.host, process.pid, process.started, std::random_device()());
}

Liveness livenessOfWriter(const std::string& name) {
    const std::vector<std::string> parts = split(name, '+');
    if (parts.size() != 4)
        return Liveness::Unknown;
    return livenessOf({parts[0], static_cast<int>(parseIndex(parts[1]).value_or(0)), parseIndex(parts[2]).value_or(0)});
}

} // namespace shardscope
