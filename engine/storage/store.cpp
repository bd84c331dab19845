#include "engine/storage/store.h"

namespace shardscope {
namespace {

[[noreturn]] void refuseUse(const Location& location) {
    refuse("{} is in a store that cannot be used in this way", location.string());
}

} // namespace

EntryKind Store::kindOf(const Location& location) const {
    refuseUse(location);
}

std::vector<FolderEntry> Store::list(const Location& folder) const {
    refuseUse(folder);
}

FileStamp Store::stampOf(const Location& location) const {
    refuseUse(location);
}

std::unique_ptr<Input> Store::open(const Location& file) const {
    refuseUse(file);
}

void Store::requireSource(const Location& location) const {
    refuseUse(location);
}

std::vector<Finding> Store::obstaclesAt(const Location& destination, Index, bool) const {
    refuseUse(destination);
}

std::unique_ptr<Output> Store::beginOutput(const Location& destination, const OutputOptions&) {
    refuseUse(destination);
}

std::unique_ptr<OutputStream> Store::create(const Location& file, Index) {
    refuseUse(file);
}

Finding existingDestination(const Location& destination) {
    return {.code = "destination_exists",
            .message = fmt::format("{} exists", destination.string()),
            .advice = "Choose another destination, or give --force to replace the checkpoint there."};
}

} // namespace shardscope
