#include "engine/models/model.h"

namespace shardscope {

Model readModel(const Location& configFile) {
    Model model{configFile, configFile.readJson()};
    model.folder = configFile.parent();
    if (!model.config.isObject())
        refuse("{} is not a model's config: it holds no JSON object", configFile.string());
    const Json& type = model.config["model_type"];
    try {
        if (!type.isString())
            refuse("it has no model_type");
        model.family = familyOf(type.string());
        if (!model.family)
            refuse("no family describes the model_type '{}'", type.string());
        model.spec = model.family->specFor(model.config);
    } catch (const Error& error) {
        model.whyUnknown = error.what();
    }
    return model;
}

} // namespace shardscope
