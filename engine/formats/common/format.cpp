#include "engine/formats/common/format.h"

namespace shardscope {

Listing Listing::of(const Location& folder) {
    Listing listing{folder};
    listing.include(folder);
    return listing;
}

void Listing::include(const Location& other) {
    for (const FolderEntry& entry : other.list()) {
        if (entry.isFolder)
            folders.insert(entry.name);
        else
            files.emplace(entry.name, other / entry.name);
    }
    if (!folders.contains(fsdpModelFolder.substr(0, fsdpModelFolder.size() - 1)))
        return;
    for (const std::string_view part : {fsdpModelFolder, fsdpOptimizerFolder})
        for (const FolderEntry& entry : (other / part).listIfReadable())
            files.emplace(std::string(part) + entry.name, other / part / entry.name);
}

} // namespace shardscope
