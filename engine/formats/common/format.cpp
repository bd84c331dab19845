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
    for (const std::string& name : folders) {
        const auto number = matchNumbers(name, "pytorch_model_fsdp_{}");
        if (!number)
            continue;
        for (const std::string& part : {name, fmt::format("optimizer_{}", number->front())})
            for (const FolderEntry& entry : (other / part).listIfReadable())
                files.emplace(part + '/' + entry.name, other / part / entry.name);
    }
}

} // namespace shardscope
