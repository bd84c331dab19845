#include "engine/formats/consolidated/adapter_folder.h"

#include "engine/formats/common/adapter_names.h"
#include "engine/layout/layout_index.h"
#include "engine/models/model.h"
#include "engine/models/parameter_names.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::consolidated {
namespace {

/// Removes the attribute under which a wrapper holds a PeftModel.
std::string fromPeftPrefix(const std::string& name) {
    const std::size_t at = name.starts_with(peftPrefix) ? std::string::npos : name.find('.' + std::string(peftPrefix));
    return at == std::string::npos ? name : name.substr(at + 1);
}

/// Returns the folder of `--model`, or nothing if it is not given.
Location givenFolderOf(const MergeRequest& request) {
    const Location given(request.source.model);
    return request.source.model.empty() || given.isFolder() ? given : given.resolved().parent();
}

Location configOf(const Layout& layout, const MergeRequest& request, const std::string& adapter, bool isAlone) {
    if (const Location given(request.source.model); isAlone && !given.empty() && isAdapterConfig(given))
        return given;
    std::vector folders{givenFolderOf(request), layout.folder};
    if (layout.trainer)
        folders.push_back(layout.trainer->location);
    if (!layout.tag.empty())
        folders.push_back(layout.folder.parent());
    std::erase_if(folders, [](const Location& folder) { return folder.empty(); });
    for (const Location& folder : folders) {
        if (isPlainName(adapter) && (folder / adapter / adapterConfigFile).isFile())
            return folder / adapter / adapterConfigFile;
        if ((isAlone || adapter == "default") && (folder / adapterConfigFile).isFile())
            return folder / adapterConfigFile;
    }
    refuse("this is a PEFT adapter, and no {0} lies beside it. The tensors do not record its lora_alpha, so give that "
           "file or its folder with --model; `model.peft_config[\"{1}\"].save_pretrained(FOLDER)` writes it. "
           "x.safetensors needs no config",
           adapterConfigFile, adapter.empty() ? "default" : adapter);
}

bool endsInOneOf(const std::string& module, const Json& names) {
    return names.isArray() && std::ranges::any_of(names.array(), [&](const Json& name) {
               return name.isString() && module.ends_with(name.string());
           });
}

/// Says where a config differs from the adapter, or nothing if it describes it.
std::string differenceOf(const Json& config, const Tensor& tensor, const AdapterPart& part) {
    const auto isEmpty = [](const Json& value) {
        return value.isNull() || value == Json(Json::Array()) || value == Json(Json::Object());
    };
    if (part.kind == "modules_to_save") {
        // PEFT adds a classifier's head, and the modules that are tied to a saved one.
        const bool mayBeAdded = (config["task_type"].isString() && config["task_type"] != Json("CAUSAL_LM")) ||
                                config["ensure_weight_tying"] == Json(true);
        return mayBeAdded || endsInOneOf(part.module, config["modules_to_save"]) ? ""
                                                                                 : "it is not among modules_to_save";
    }
    if (part.kind == "lora_magnitude_vector")
        return config["use_dora"] == Json(true) ? "" : "use_dora is not set";
    if (part.kind != "lora_A" && part.kind != "lora_embedding_A")
        return {};
    // Adapters of stacked experts have one rank for each of them, and PEFT renames their targets.
    if (!isEmpty(config["target_parameters"]) || part.module.find(".experts") != std::string::npos)
        return {};
    if (config["target_modules"].isArray() && config["ensure_weight_tying"] != Json(true) &&
        !endsInOneOf(part.module, config["target_modules"]))
        return "its module is not among target_modules";
    if (isEmpty(config["rank_pattern"]) && !tensor.shape.empty() && config["r"] != Json(tensor.shape.front()))
        return fmt::format("its rank is {}, and r is {}", tensor.shape.front(), toText(config["r"]));
    return {};
}

void checkAgainstConfig(const Adapter& adapter, const Json& config) {
    std::map<std::string, std::set<std::string>> kindsOfModule;
    for (const Tensor* tensor : adapter.tensors) {
        const std::optional<AdapterPart> part = adapterPartOf(tensor->name);
        if (!part)
            continue;
        if (const std::string difference = differenceOf(config, *tensor, *part); !difference.empty())
            refuse("{} does not describe {}: {}", adapter.config.string(), tensor->name, difference);
        if (part->kind.starts_with("lora_"))
            kindsOfModule[part->module].insert(part->kind);
    }
    const std::size_t needed = config["use_dora"] == Json(true) ? 3 : 2;
    for (const auto& [module, kinds] : kindsOfModule)
        if (kinds.size() < needed)
            refuse(
                "the adapter of {} has only {}, and PEFT would make up the rest. A frozen part of an adapter is lost "
                "with exclude_frozen_parameters",
                module, join({kinds.begin(), kinds.end()}, " and "));
}

/// Tells whether PEFT saves this tensor of the base model with an adapter, although it is not known to be trained.
bool goesWithAdapter(const Layout& layout, const Tensor& tensor, const Json& config) {
    static const RE2 embeddings(R"(.*\.(embed_tokens|lm_head)(\.base_layer)?\.weight)");
    if (tensor.kind == TensorKind::Unknown && tensor.name.ends_with(".bias"))
        return config["bias"] == Json("all") ||
               (config["bias"] == Json("lora_only") && tensor.name.ends_with(".base_layer.bias"));
    // The rows of added tokens are in no base model.
    const Json vocabulary = layout.model ? layout.model->config["vocab_size"] : Json();
    return vocabulary.isInteger() && tensor.shape.size() == 2 && tensor.shape.front() > vocabulary.integer() &&
           RE2::FullMatch(tensor.name, embeddings);
}

} // namespace

bool areOfPeft(const std::vector<std::string>& names, const ModelFiles& files) {
    if (std::ranges::any_of(names, [](const std::string& name) { return name.starts_with(peftPrefix); }))
        return true;
    // transformers' `add_adapter` leaves the model unwrapped. A model with code of its own may have adapters built in.
    if (std::ranges::none_of(names, [](const std::string& name) { return savedAdapterName(name) != name; }))
        return false;
    const auto path = files.find("config.json");
    const Json config = path == files.end() ? Json() : path->second.readJson();
    return files.contains(adapterConfigFile) || (config.find("model_type") && !config.find("auto_map"));
}

bool holdsAdapter(const Layout& layout, const MergeRequest& request) {
    std::vector<std::string> names;
    for (const Tensor& tensor : layout.tensors)
        names.push_back(fromPeftPrefix(withoutWrappers(tensor.name)));
    return areOfPeft(names, modelFilesFor(layout, request));
}

bool holdsBaseOfAdapter(const Layout& layout) {
    std::set<std::string> wrapped;
    for (const Tensor& tensor : layout.tensors)
        for (std::size_t copy = 0; copy <= tensor.aliases.size(); ++copy)
            if (const std::string& name = copy == 0 ? tensor.name : tensor.aliases[copy - 1];
                name.find(".base_layer.") != std::string::npos && tensor.kind != TensorKind::Buffer &&
                !name.ends_with("bias"))
                wrapped.insert(name.substr(0, name.find(".base_layer.")));
    const auto lacksBase = [&](const Tensor& tensor) {
        const std::optional<AdapterPart> part = adapterPartOf(tensor.name);
        return part && part->kind.starts_with("lora_") &&
               !wrapped.contains(part->module.substr(0, part->module.find(".base_layer")));
    };
    return !wrapped.empty() && std::ranges::none_of(layout.tensors, lacksBase);
}

std::vector<const Tensor*> tensorsOfPeftModel(const Layout& layout) {
    const auto isInside = [](const Tensor& t) {
        return fromPeftPrefix(withoutWrappers(t.name)).starts_with(peftPrefix);
    };
    const bool isWrapped = std::ranges::any_of(layout.tensors, isInside);
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : layout.tensors)
        if (tensor.kind != TensorKind::Nameless &&
            (!isWrapped || isInside(tensor) || tensor.name == "prompt_embeddings"))
            tensors.push_back(&tensor);
    return tensors;
}

std::string nameInAdapterFile(std::string name) {
    name = fromPeftPrefix(name);
    const bool isWrapped = name.starts_with(peftPrefix) || name == "prompt_embeddings";
    return (isWrapped ? "" : std::string(peftPrefix)) + savedAdapterName(std::move(name));
}

ModelFiles modelFilesFor(const Layout& layout, const MergeRequest& request) {
    ModelFiles files = modelFilesOf(layout);
    if (const Location given = givenFolderOf(request); !given.empty() && (given / adapterConfigFile).isFile())
        files.merge(modelFilesIn(given));
    if (layout.edits && layout.edits->foldsAdapter)
        files.erase(adapterConfigFile);
    return files;
}

std::vector<Adapter> adaptersOf(const Layout& layout, const MergeRequest& request) {
    std::set<std::string> all;
    std::set<std::string> trained;
    for (const Tensor& tensor : layout.tensors) {
        if (const std::optional<AdapterPart> part = adapterPartOf(tensor.name); part && !part->adapter.empty()) {
            all.insert(part->adapter);
            if (tensor.kind == TensorKind::Trainable)
                trained.insert(part->adapter);
        }
    }
    const bool hasSavedNames = all.empty();
    const bool isAllAdapter = hasSavedNames || !holdsBaseOfAdapter(layout);
    const std::set<std::string> chosen = hasSavedNames                               ? std::set{std::string()}
                                         : request.trainableOnly && !trained.empty() ? trained
                                                                                     : all;
    std::vector<Adapter> adapters;
    for (const std::string& name : chosen) {
        if (chosen.size() > 1 && !isPlainName(name))
            refuse("the adapter's name '{}' cannot be that of a folder", name);
        Adapter adapter{chosen.size() == 1 || name == "default" ? "" : name + '/',
                        configOf(layout, request, name, all.size() < 2)};
        const Json config = adapter.config.readJson();
        const bool isLora = config["peft_type"] == Json("LORA");
        if (!isLora && !layout.files.front().name.starts_with("adapter_model."))
            refuse("{} describes an adapter of the type {}, and only LoRA's saved names are known; merge to "
                   "x.safetensors, which keeps the checkpoint's own",
                   adapter.config.string(), toText(config["peft_type"]));
        for (const Tensor* each : tensorsOfPeftModel(layout)) {
            const Tensor& tensor = *each;
            const std::optional<AdapterPart> part = adapterPartOf(tensor.name);
            if (part ? part->adapter == name || part->adapter.empty()
                     : tensor.kind == TensorKind::Trainable || (tensor.kind == TensorKind::Unknown && isAllAdapter) ||
                           goesWithAdapter(layout, tensor, config))
                adapter.tensors.push_back(&tensor);
        }
        if (isLora)
            checkAgainstConfig(adapter, config);
        adapters.push_back(std::move(adapter));
    }
    return adapters;
}

} // namespace shardscope::consolidated
