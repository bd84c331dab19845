// Prints the name, shape and aliases of each parameter of the config.json in its argument, for transformers to judge.

#include "engine/models/family.h"

using namespace shardscope;

int main(int argc, char** argv) {
    const Json config = parseJson(argc == 2 ? argv[1] : "{}", "the argument");
    const ModelSpec spec = familyOf(config["model_type"].string())->specFor(config);
    Json::Array parameters;
    for (const ParameterSpec& parameter : spec.parameters)
        parameters.push_back(Json::Array{parameter.name, toJson(parameter.shape), toJson(parameter.aliases)});
    fmt::print("{}\n", toText(parameters));
}
