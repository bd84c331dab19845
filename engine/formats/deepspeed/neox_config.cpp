#include "engine/formats/deepspeed/neox_config.h"

#include "engine/models/model.h"
#include "engine/support/yaml.h"

namespace shardscope::deepspeed {

Json neoxSettingsIn(const Location& tagFolder) {
    Json settings = Json::Object();
    const Location folder = tagFolder / "configs";
    for (const FolderEntry& entry : folder.listIfReadable()) {
        if (entry.isFolder ||
            !(entry.name.ends_with(".yml") || entry.name.ends_with(".yaml") || entry.name.ends_with(".json")))
            continue;
        const Json file = parseYaml((folder / entry.name).readText(), (folder / entry.name).string());
        for (auto [key, value] : file.isObject() ? file.object() : Json::Object()) {
            std::ranges::replace(key, '-', '_');
            settings.set(key, std::move(value));
        }
    }
    return settings;
}

void completeNeoxArgs(Layout& layout) {
    py::Value args = layout.state.other["args"];
    if (!args.isMapping() || !args.find("model_parallel_size") || !args.find("padded_vocab_size"))
        return;
    Json settings = neoxSettingsIn(layout.folder);
    if (const Model* model = layout.model.get();
        model && model->config["model_type"] == Json("gpt_neox") && !settings.find("num_layers"))
        settings.set("gpt_j_residual", model->config["use_parallel_residual"] != Json(false));
    for (const char* key : {"gpt_j_residual", "num_kv_heads"})
        if (!args.find(key) && settings.find(key))
            args = args.with(key, py::fromJson(settings[key]));
    layout.state.other = layout.state.other.with("args", args);
}

} // namespace shardscope::deepspeed
