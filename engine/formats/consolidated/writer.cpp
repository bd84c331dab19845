#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/file_names.h"
#include "engine/formats/common/model_files.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/consolidated/adapter_folder.h"
#include "engine/formats/consolidated/consolidated.h"
#include "engine/formats/consolidated/pretrained_names.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::consolidated {
namespace {

constexpr Index defaultShardBytes = 5'000'000'000;

struct Output {
    SafetensorsEntry entry;
    const Tensor* tensor;
    std::string_view role;
    /// Copy 0 has the tensor's own name, and later ones its aliases.
    std::size_t copy = 0;
    /// The box is set if the entry holds only this part of the tensor.
    std::optional<Box> box;
    Index bytes() const { return bytesOf(entry.dtype, elementsOf(entry.shape)); }
};

/// Gives tensors the names of a folder, after a change that `before` may make.
struct Naming {
    PretrainedNames names;
    std::function<std::string(const std::string&)> before = std::identity();

    bool keeps(const std::string& own) const { return names.keeps(before(own)); }
    std::string of(const std::string& own) const { return names.of(before(own)); }
    std::vector<ExpertPart> expertsIn(const std::string& own, const Shape& shape) const {
        return names.expertsIn(before(own), shape);
    }
};

std::vector<const Tensor*> tensorsToWrite(const TargetBuilder& builder) {
    builder.requireFullTensors();
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : builder.source.tensors)
        if (builder.merge.trainableOnly ? tensor.kind == TensorKind::Trainable : tensor.kind != TensorKind::Nameless)
            tensors.push_back(&tensor);
    if (builder.merge.trainableOnly && tensors.empty())
        refuse("--trainable-only: this checkpoint does not say which tensors are trained");
    return tensors;
}

/// Chooses the type of floating weights. A quantized model has none, as its codes and scales must stay as they are.
std::optional<DType> weightTypeOf(const TargetBuilder& builder, const std::vector<const Tensor*>& tensors) {
    if (builder.reshape.format == sameFormat)
        return std::nullopt;
    const Tensor* quantized = findQuantized(builder.source, tensors);
    const std::string& asked = builder.merge.dtype;
    const std::optional<DType> type = asked.empty() ? DType::F32 : dtypeNamed(asked);
    if (!type || !canConvert(DType::Bool, *type) || !isFloating(*type))
        refuse("--dtype takes fp32, bf16, fp16 or float64, not '{}'", asked);
    if (quantized && !asked.empty())
        refuse("{} is quantized, and --dtype would change its codes or scales without applying them. Leave out "
               "--dtype, and every tensor keeps its type",
               quantized->name);
    return quantized ? std::nullopt : type;
}

std::vector<Output> outputsOf(TargetBuilder& builder, const std::vector<const Tensor*>& tensors,
                              const Naming& names = {}) {
    const MergeRequest& options = builder.merge;
    const std::optional<DType> type = weightTypeOf(builder, tensors);
    std::vector<Output> outputs;
    std::vector<Output> moments;
    for (const Tensor* tensor : tensors) {
        const Content* weights = names.keeps(tensor->name) ? tensor->bestWeights() : nullptr;
        for (std::size_t copy = 0; weights && copy <= (options.dropTied ? 0 : tensor->aliases.size()); ++copy) {
            const std::string& own = copy == 0 ? tensor->name : tensor->aliases[copy - 1];
            const DType dtype = isFloating(weights->dtype) ? type.value_or(weights->dtype) : weights->dtype;
            // Neither moments nor scales would follow their experts out of a stack.
            const std::vector<ExpertPart> experts =
                options.optimizer || !type ? std::vector<ExpertPart>() : names.expertsIn(own, tensor->shape);
            for (const ExpertPart& expert : experts)
                outputs.push_back({{expert.name, dtype, {expert.box.size[1], expert.box.size[2]}},
                                   tensor,
                                   weights->role,
                                   copy,
                                   expert.box});
            if (experts.empty() && names.keeps(own))
                outputs.push_back({{names.of(own), dtype, tensor->shape}, tensor, weights->role, copy});
            if (weights->dtype == DType::F64 && dtype == DType::F32 && options.dtype.empty())
                builder.warn("float64 tensors are rounded to float32; --dtype float64 keeps them");
        }
        // In 16 bits most variances would round to zero, and the next update would be far too large.
        const DType momentType = type == DType::F64 ? DType::F64 : DType::F32;
        for (const Content& content : tensor->contents)
            if (options.optimizer && role::isMoment(content.role) && names.keeps(tensor->name))
                moments.push_back({{fmt::format("{}{}.{}", momentPrefix, content.role, names.of(tensor->name)),
                                    isFloating(content.dtype) ? momentType : content.dtype, tensor->shape},
                                   tensor,
                                   content.role});
    }
    if (outputs.empty() && moments.empty())
        refuse("this checkpoint holds no named tensors to merge");
    if (options.optimizer && moments.empty())
        builder.warn("the checkpoint has no named optimizer state, so --optimizer adds nothing");
    outputs.insert(outputs.end(), moments.begin(), moments.end());
    std::unordered_set<std::string_view> taken;
    for (const Output& output : outputs)
        if (!taken.insert(output.entry.name).second)
            refuse("two tensors would be named {}", output.entry.name);
    std::vector<std::string> extras;
    for (const auto& [name, value] : builder.source.state.moduleExtras)
        extras.push_back(name.string());
    if (!extras.empty())
        builder.warn(fmt::format("entries of the model that are no tensors are not written: {}", joinFirst(extras)));
    return outputs;
}

std::string ownMetadataTextOf(const TargetBuilder& builder, const Naming& names = {}) {
    OwnMetadata own = ownMetadataOf(builder.source, builder.merge.optimizer);
    std::vector lists{&own.frozen, &own.buffers};
    for (std::vector<std::string>& tie : own.ties)
        lists.push_back(&tie);
    for (OwnMetadata::Group& group : own.groups)
        lists.push_back(&group.members);
    for (std::vector<std::string>* list : lists)
        for (std::string& name : *list)
            name = names.of(name);
    return toText(toJson(own));
}

/// Merged weights get published, so a run's own keys stay out. Only another safetensors file's metadata goes along.
Metadata metadataOf(const TargetBuilder& builder, const Naming& names = {}) {
    const Layout& source = builder.source;
    Metadata metadata{{"format", "pt"}};
    if (source.state.step)
        metadata.emplace_back("step", std::to_string(*source.state.step));
    if (source.format == "safetensors")
        for (const auto& [key, value] : source.state.other.items())
            metadata.emplace_back(key.string(), value.string());
    metadata.emplace_back(ownMetadataKey, ownMetadataTextOf(builder, names));
    return metadata;
}

void addSafetensors(TargetBuilder& builder, std::string name, std::vector<Output> outputs, const Metadata& metadata) {
    // Wider types go first, which keeps every tensor aligned.
    std::ranges::stable_sort(outputs, std::greater(),
                             [](const Output& output) { return std::max(bitsOf(output.entry.dtype), 8); });
    const FileId file = builder.addFile(std::move(name));
    std::vector<SafetensorsEntry> entries;
    for (const Output& output : outputs) {
        const Address address{file, static_cast<std::int32_t>(entries.size())};
        const Shape& shape = output.entry.shape;
        builder.addPart(
            *output.tensor, output.role, output.entry.dtype, output.copy,
            {output.box ? boxSlice(*output.box) : fullSlice(shape), Placement::single(elementsOf(shape), address)});
        entries.push_back(output.entry);
    }
    builder.appendSafetensors(file, entries, metadata);
}

void addShards(TargetBuilder& builder, const std::vector<Output>& outputs, const Metadata& metadata, Index shardBytes,
               const std::string& stem = "model") {
    std::vector<std::vector<Output>> shards(1);
    Index total = 0;
    Index inShard = 0;
    for (const Output& output : outputs) {
        if (inShard > 0 && inShard + output.bytes() > shardBytes) {
            shards.emplace_back();
            inShard = 0;
        }
        shards.back().push_back(output);
        inShard = checkedAdd(inShard, output.bytes());
        total = checkedAdd(total, output.bytes());
    }
    Json::Object weightMap;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
        const std::string name = fmt::format("{}-{:05}-of-{:05}.safetensors", stem, shard + 1, shards.size());
        for (const Output& output : shards[shard])
            weightMap.emplace_back(output.entry.name, name);
        addSafetensors(builder, name, shards[shard],
                       shard + 1 == shards.size() ? metadata : Metadata{{"format", "pt"}});
    }
    const Json index =
        Json::Object{{"metadata", Json::Object{{"total_size", total}}}, {"weight_map", std::move(weightMap)}};
    builder.appendBytes(builder.addFile(stem + ".safetensors.index.json"), toText(index, true) + "\n");
}

bool describesQuantization(const std::string& file) {
    return file == "quantize_config.json" || file == "quantization_config.json" || file == "hf_quant_config.json";
}

std::string withoutQuantization(std::string config) {
    for (const char* key : {"quantization_config", "text_config.quantization_config"})
        config = withConfigValue(std::move(config), key, {});
    return config;
}

void addModel(TargetBuilder& builder, const std::vector<const Tensor*>& tensors, const Naming& names,
              const Metadata& metadata, ModelFiles files) {
    addShards(builder, outputsOf(builder, tensors, names), metadata,
              builder.merge.maxShardSize.value_or(defaultShardBytes));
    // With this file in the folder, transformers would look for an adapter.
    files.erase(adapterConfigFile);
    // transformers loads the weights in the type that the config names.
    const std::optional<DType> type = weightTypeOf(builder, tensors);
    const bool isDequantized = hasFinding(builder.source, finding::dequantized);
    if (isDequantized)
        std::erase_if(files, [](const auto& file) { return describesQuantization(file.first); });
    for (const auto& [name, path] : files)
        name == "config.json" && type
            ? builder.addRewritten(
                  name, path,
                  configFor(
                      builder,
                      configWithType(isDequantized ? withoutQuantization(path.readText()) : path.readText(), *type)))
            : builder.addCopy(name, path);
    if (!files.contains("config.json"))
        builder.warn("no config.json lies beside the source; transformers needs one in the folder");
}

/// transformers loads a folder with a model and an adapter as the one with the other.
void addBaseOfAdapters(TargetBuilder& builder, ModelFiles files) {
    std::vector<const Tensor*> tensors = tensorsOfPeftModel(builder.source);
    files.emplace(adapterConfigFile, Location());
    const PretrainedNames wrapped(builder.source, tensors, files);
    const auto plain = [&](const std::string& own) {
        return withoutAdapterWrappers(wrapped.of(own).substr(peftPrefix.size()));
    };
    std::erase_if(tensors, [](const Tensor* tensor) { return adapterPartOf(tensor->name).has_value(); });
    Layout base{.format = builder.source.format, .model = builder.source.model};
    for (const Tensor* tensor : tensors) {
        Tensor& renamed = base.tensors.emplace_back(*tensor);
        renamed.name = plain(renamed.name);
        std::ranges::transform(renamed.aliases, renamed.aliases.begin(), plain);
    }
    std::vector<const Tensor*> renamed;
    for (const Tensor& tensor : base.tensors)
        renamed.push_back(&tensor);
    files.erase(adapterConfigFile);
    addModel(builder, tensors, {{base, renamed, files}, plain}, {{"format", "pt"}}, files);
}

void addAdapters(TargetBuilder& builder, ModelFiles files) {
    const bool withBase = !builder.merge.trainableOnly;
    if (withBase && !files.contains("config.json"))
        refuse("this is a PEFT model with its base weights, and no config.json says what model that is. Give "
               "--trainable-only for the adapter alone, --model for a folder with both, or merge to x.safetensors");
    std::set<const Tensor*> written;
    for (const Adapter& adapter : adaptersOf(builder.source, builder.merge)) {
        Naming names{{builder.source, adapter.tensors, {{adapterConfigFile, adapter.config}}}};
        // transformers finds DoRA's magnitude only under the name of a module's weight, which PEFT loads too.
        if (withBase)
            names.before = [](const std::string& own) {
                const std::string saved = savedAdapterName(own);
                return saved.ends_with(".lora_magnitude_vector") ? saved + ".weight" : own;
            };
        addSafetensors(builder, adapter.folder + "adapter_model.safetensors",
                       outputsOf(builder, adapter.tensors, names), metadataOf(builder, names));
        builder.addCopy(adapter.folder + adapterConfigFile, adapter.config);
        written.insert(adapter.tensors.begin(), adapter.tensors.end());
    }
    if (withBase)
        return addBaseOfAdapters(builder, std::move(files));
    // Without the base model, whatever else was saved may have been trained.
    const bool holdsBase = holdsBaseOfAdapter(builder.source);
    for (const Tensor& tensor : builder.source.tensors)
        if (!holdsBase && tensor.kind == TensorKind::Unknown && !written.contains(&tensor))
            builder.target.dropped.push_back(fmt::format("{}, which is no part of the adapter", tensor.name));
    // With a config.json in the folder, transformers would look for the base model's weights there too.
    for (const auto& [name, path] : files)
        if (name != adapterConfigFile && name != "config.json" && !describesQuantization(name))
            builder.addCopy(name, path);
}

void addTorch(TargetBuilder& builder, std::string name) {
    const FileId file = builder.addFile(std::move(name));
    py::Items items;
    for (const Output& output :
         outputsOf(builder, tensorsToWrite(builder))) // an alias follows its tensor, and shares its storage
        items.emplace_back(output.entry.name,
                           output.copy > 0 ? items.back().second
                                           : builder.addFull(file, *output.tensor, output.role, output.entry.dtype));
    const py::Value root = py::makeOrderedDict(std::move(items));
    // The metadata is an attribute, so that `load_state_dict` does not take it for a tensor.
    root.node()->call->state = py::makeDict({{std::string(ownMetadataKey), ownMetadataTextOf(builder)}});
    builder.appendArchive(file, root);
}

bool holdsOtherWeights(const std::string& name) {
    return std::ranges::any_of(
        std::array{".index.json", ".h5", ".msgpack", ".onnx", ".onnx_data", ".gguf", ".ot", ".tflite"},
        [&](const char* ending) { return name.ends_with(ending); });
}

/// Other weights in the folder, such as those for another framework, would not have the edits.
void addFilesBesideModel(TargetBuilder& builder) {
    ModelFiles files = modelFilesOf(builder.source);
    for (const Companion& companion : builder.source.companions)
        if (companion.location.isFile() && !isCheckpointFileName(companion.name) && !holdsOtherWeights(companion.name))
            files.emplace(companion.name, companion.location);
    for (const auto& [name, path] : files)
        builder.addCopy(name, path);
}

void refuseShardSize(const TargetBuilder& builder) {
    if (builder.merge.maxShardSize)
        refuse("--max-shard-size is for a folder of shards, and the destination is one file");
}

} // namespace

void writeSafetensors(TargetBuilder& builder) {
    refuseShardSize(builder);
    builder.target.singleFile = true;
    addSafetensors(builder, "model.safetensors", outputsOf(builder, tensorsToWrite(builder)), metadataOf(builder));
}

void writeTorch(TargetBuilder& builder) {
    refuseShardSize(builder);
    builder.target.singleFile = true;
    addTorch(builder, "model.pt");
}

void writeFolder(TargetBuilder& builder) {
    builder.requireFullTensors();
    ModelFiles files = modelFilesFor(builder.source, builder.merge);
    if (holdsAdapter(builder.source, builder.merge))
        return addAdapters(builder, std::move(files));
    const std::vector<const Tensor*> tensors = tensorsToWrite(builder);
    const Naming names{{builder.source, tensors, files}};
    addModel(builder, tensors, names, metadataOf(builder, names), std::move(files));
}

void rewrite(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const bool isTorch = source.format == "torch";
    const std::string own = source.files.front().name;
    const bool isSharded = own.ends_with(".index.json") || own.find("-of-") != std::string::npos;
    const std::string given = lowerCase(Location(builder.reshape.destination).name());
    builder.target.singleFile = isCheckpointFileName(given) || (!isSharded && own.find("model.") == std::string::npos);
    if (isCheckpointFileName(given) && given.ends_with(".safetensors") == isTorch)
        refuse("`edit` keeps the format, and {} names another; `merge` takes the same edits", given);
    const std::string stem = own.substr(0, std::min(own.find('.'), own.find("-0")));
    const std::string name = isSharded ? stem + (isTorch ? ".bin" : ".safetensors") : own;
    const auto* saved = dynamic_cast<const TorchDetails*>(source.details.get());
    // `merge --optimizer` has its moments among the weights.
    if (saved && (!saved->optimizerKey.empty() || !builder.merge.optimizer)) {
        rewriteTorch(builder, *saved, name);
    } else if (isTorch) {
        addTorch(builder, name);
    } else if (isSharded && !builder.target.singleFile) {
        Index largest = 0;
        for (const File& file : source.files)
            largest = std::max(largest, file.isBorrowed ? 0 : file.stamp.size);
        addShards(builder, outputsOf(builder, tensorsToWrite(builder)), metadataOf(builder), largest, stem);
    } else {
        addSafetensors(builder, name, outputsOf(builder, tensorsToWrite(builder)), metadataOf(builder));
    }
    if (!builder.target.singleFile)
        addFilesBesideModel(builder);
}

} // namespace shardscope::consolidated
