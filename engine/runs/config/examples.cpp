#include "engine/runs/config/examples.h"

#include "engine/runs/config/config_document.h"
#include "engine/support/json_edit.h"
#include "engine/support/resource.h"

namespace shardscope {

std::vector<Resource> exampleResources();

void unpackExamples(const fs::path& folder) {
    fs::create_directories(folder);
    for (const Resource& example : exampleResources())
        if (const fs::path file = folder / fs::path(example.name).filename();
            !fs::exists(file) || readFile(file) != example.content)
            replaceFile(file, example.content);
}

std::vector<ConfigText> examplePresets(const fs::path& folder) {
    std::vector<ConfigText> presets;
    for (const Resource& example : exampleResources()) {
        // A config's first line is a comment that gives its title.
        if (example.name.ends_with(".json"))
            presets.push_back({std::string(example.content.substr(3, example.content.find('\n') - 3)),
                               moveConfigText(std::string(example.content), folder, {})});
    }
    return presets;
}

std::string moveConfigText(std::string text, const fs::path& from, const fs::path& to) {
    std::vector<Finding> ignored;
    const Json meant = parseConfig(text, "config", from, ignored);
    const Json moved = parseConfig(text, "config", to.empty() ? "/" : to, ignored);
    for (const char* key : {"model", "model.pretrained", "data.train", "data.validation"})
        if (const Json& path = configValue(meant, key); path.isString() && !(path == configValue(moved, key)))
            text = withConfigValue(std::move(text), key, path);
    return text;
}

} // namespace shardscope
