#include "tests/fuzz/targets.h"

#include <unistd.h>

namespace shardscope::fuzz {

bool Target::run(std::string_view input) const {
    try {
        parse(input);
        return true;
    } catch (const Error&) {
        return false;
    }
}

std::vector<std::string> Target::corpus() const {
    std::vector<std::string> inputs;
    if (const fs::path folder = seedPath("fuzz") / name; fs::exists(folder))
        for (const fs::directory_entry& entry : fs::directory_iterator(folder))
            inputs.push_back(readFile(entry.path()));
    return inputs;
}

std::vector<Target> allTargets() {
    std::vector<Target> targets;
    for (const std::vector<Target>& kind : {parserTargets(), textTargets(), checkpointTargets()})
        targets.insert(targets.end(), kind.begin(), kind.end());
    return targets;
}

fs::path seedPath(const fs::path& relative) {
    return fs::path(SHARDSCOPE_SOURCE_DIR) / "tests/data" / relative;
}

const fs::path& scratchFolder() {
    static const struct Folder {
        fs::path path = fs::temp_directory_path() / fmt::format("shardscope-fuzz-{}", ::getpid());
        Folder() { fs::create_directories(path); }
        ~Folder() { fs::remove_all(path); }
    } folder;
    return folder.path;
}

void promise(bool kept, const char* what) {
    if (!kept)
        throw std::logic_error(std::string("broken promise: ") + what);
}

} // namespace shardscope::fuzz
