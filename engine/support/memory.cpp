#include "engine/support/memory.h"

#include "engine/support/file.h"
#include "engine/support/text.h"

#include <sys/sysinfo.h>

#include <fstream>

namespace shardscope {
namespace {

/// The kernel's files have no size, so readFile() would find them empty.
std::string valueAfter(const fs::path& file, std::string_view label) {
    std::ifstream stream(file);
    for (std::string line; std::getline(stream, line);)
        if (line.starts_with(label))
            return std::string(trimmed(std::string_view(line).substr(label.size())));
    return {};
}

} // namespace

/// Slurm and containers set their limit on a control group above the process's own.
Index memoryOfMachine() {
    struct sysinfo machine{};
    ::sysinfo(&machine);
    auto bytes = static_cast<Index>((machine.totalram + machine.totalswap) * machine.mem_unit);
    fs::path group = "/sys/fs";
    for (const fs::path& name : fs::path("cgroup") / fs::path(valueAfter("/proc/self/cgroup", "0::")).relative_path())
        bytes = std::min(bytes, parseIndex(valueAfter((group /= name) / "memory.max", "")).value_or(bytes));
    return bytes;
}

MemoryUse memoryUse() {
    const auto bytesOf = [](std::string_view label) {
        return std::atoll(valueAfter("/proc/self/status", label).c_str()) << 10;
    };
    return {bytesOf("VmRSS:"), bytesOf("VmHWM:")};
}

void requireMemory(Index needed, std::optional<Index> limit, Index spare, std::string_view advice) {
    const Index most = limit ? *limit : memoryOfMachine();
    // What the process holds differs a little from run to run, and the figure must do for the next one.
    const Index enough = ceilDiv(needed + needed / 16 + spare, 1 << 20) + 2;
    if (needed > most)
        refuse("this needs {} MiB of memory, and {} {}{}{}{}", enough, limit ? "--memory allows" : "the machine allows",
               formatBytes(most), limit ? fmt::format("; give --memory {}M", enough) : "", advice.empty() ? "" : ". ",
               advice);
}

} // namespace shardscope
