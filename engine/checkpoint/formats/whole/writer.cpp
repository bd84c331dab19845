#include "engine/checkpoint/formats/note.h"
#include "engine/checkpoint/formats/state_dict.h"
#include "engine/checkpoint/formats/target_builder.h"
#include "engine/checkpoint/formats/whole/whole.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::whole {
namespace {

constexpr Index defaultShardBytes = 5'000'000'000;

struct Output {
    SafetensorsEntry entry;
    const Tensor* tensor;
    std::string_view role;
    /// 0 for the tensor's own name, and then its aliases.
    std::size_t copy = 0;
    Index bytes() const { return bytesOf(entry.dtype, elementsOf(entry.shape)); }
};

void warnOfOtherState(TargetBuilder& builder) {
    const TrainingState& state = builder.source.state;
    std::vector<std::string> names;
    for (const auto& [name, value] : state.moduleExtras)
        names.push_back(name.string());
    if (!names.empty())
        builder.warn(fmt::format("entries of the model that are no tensors are not written: {}", joinFirst(names)));
    names.clear();
    for (const auto& [key, value] : state.other.items())
        if (key.isString() && holdsTensor(value))
            names.push_back(key.string());
    if (!names.empty())
        builder.warn(fmt::format("tensors outside the model are not written: {}", joinFirst(names)));
}

std::vector<Output> outputsOf(TargetBuilder& builder) {
    const TargetOptions& options = builder.options;
    builder.requireWholeTensors();
    if (options.trainableOnly &&
        std::ranges::none_of(builder.source.tensors, [](const Tensor& t) { return t.kind == TensorKind::Trainable; }))
        refuse("--trainable-only: this checkpoint does not say which tensors are trained");
    const auto typeOf = [&](const Content& content) {
        return isFloating(content.dtype) ? options.dtype.value_or(DType::F32) : content.dtype;
    };
    std::vector<Output> outputs;
    std::vector<Output> moments;
    for (const Tensor& tensor : builder.source.tensors) {
        if (tensor.kind == TensorKind::Nameless || (options.trainableOnly && tensor.kind != TensorKind::Trainable))
            continue;
        if (const Content* weights = tensor.bestWeights()) {
            for (std::size_t copy = 0; copy <= (options.dropTied ? 0 : tensor.aliases.size()); ++copy)
                outputs.push_back({{copy == 0 ? tensor.name : tensor.aliases[copy - 1], typeOf(*weights), tensor.shape},
                                   &tensor,
                                   weights->role,
                                   copy});
            if (weights->dtype == DType::F64 && !options.dtype)
                builder.warn("float64 tensors are rounded to float32; --dtype float64 keeps them");
        }
        for (const Content& content : tensor.contents)
            if (options.optimizer && role::isMoment(content.role))
                moments.push_back(
                    {{fmt::format("{}{}.{}", momentPrefix, content.role, tensor.name), typeOf(content), tensor.shape},
                     &tensor,
                     content.role});
    }
    if (outputs.empty() && moments.empty())
        refuse("this checkpoint holds no named tensors to merge");
    if (options.optimizer && moments.empty())
        builder.warn("the checkpoint has no named optimizer state, so --optimizer adds nothing");
    if (!moments.empty() && options.dtype && bitsOf(*options.dtype) < 32)
        builder.warn(fmt::format("the moments are also rounded to {}, which is too coarse to resume from",
                                 nameOf(*options.dtype)));
    outputs.insert(outputs.end(), moments.begin(), moments.end());
    std::unordered_set<std::string_view> names;
    for (const Output& output : outputs)
        if (!names.insert(output.entry.name).second)
            refuse("two tensors would be named {}", output.entry.name);
    warnOfOtherState(builder);
    return outputs;
}

Metadata metadataOf(const TargetBuilder& builder) {
    const Layout& source = builder.source;
    Metadata metadata{{"format", "pt"}};
    if (source.state.step)
        metadata.emplace_back("step", std::to_string(*source.state.step));
    for (const auto& [key, value] : source.state.other.items())
        if (key.isString() && value.isString() && key.string() != "format" && key.string() != "step" &&
            key.string() != noteKey)
            metadata.emplace_back(key.string(), value.string());
    metadata.emplace_back(noteKey, toText(toJson(noteOf(source, builder.options.optimizer))));
    return metadata;
}

void addSafetensors(TargetBuilder& builder, std::string name, std::vector<Output> outputs, const Metadata& metadata) {
    // Wider types first, which keeps every tensor aligned.
    std::ranges::stable_sort(outputs, std::greater(),
                             [](const Output& output) { return std::max(bitsOf(output.entry.dtype), 8); });
    const FileId file = builder.addFile(std::move(name));
    std::vector<SafetensorsEntry> entries;
    for (const Output& output : outputs) {
        const Address address{file, static_cast<std::int32_t>(entries.size())};
        const Shape& shape = output.entry.shape;
        builder.addPart(*output.tensor, output.role, output.entry.dtype, output.copy,
                        {wholeSlice(shape), Placement::whole(elementsOf(shape), address)});
        entries.push_back(output.entry);
    }
    builder.appendSafetensors(file, entries, metadata);
}

void refuseShardSize(const TargetBuilder& builder) {
    if (builder.options.maxShardSize)
        refuse("--max-shard-size is for a folder of shards, and the destination is one file");
}

} // namespace

void writeSafetensors(TargetBuilder& builder) {
    refuseShardSize(builder);
    builder.target.singleFile = true;
    addSafetensors(builder, "model.safetensors", outputsOf(builder), metadataOf(builder));
}

void writeTorch(TargetBuilder& builder) {
    refuseShardSize(builder);
    builder.target.singleFile = true;
    const FileId file = builder.addFile("model.pt");
    py::Items items;
    for (const Output& output : outputsOf(builder)) // an alias follows its tensor, and shares its storage
        items.emplace_back(output.entry.name,
                           output.copy > 0 ? items.back().second
                                           : builder.addWhole(file, *output.tensor, output.role, output.entry.dtype));
    const py::Value root = py::makeOrderedDict(std::move(items));
    // As an attribute, where `load_state_dict` does not take it for a tensor.
    root.node()->call->state =
        py::makeDict({{std::string(noteKey), toText(toJson(noteOf(builder.source, builder.options.optimizer)))}});
    builder.appendArchive(file, root);
}

void writeFolder(TargetBuilder& builder) {
    std::vector<std::vector<Output>> shards(1);
    Index total = 0;
    Index inShard = 0;
    for (const Output& output : outputsOf(builder)) {
        if (inShard > 0 && inShard + output.bytes() > builder.options.maxShardSize.value_or(defaultShardBytes)) {
            shards.emplace_back();
            inShard = 0;
        }
        shards.back().push_back(output);
        inShard = checkedAdd(inShard, output.bytes());
        total = checkedAdd(total, output.bytes());
    }
    Json::Object weightMap;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
        const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
        for (const Output& output : shards[shard])
            weightMap.emplace_back(output.entry.name, name);
        addSafetensors(builder, name, shards[shard],
                       shard + 1 == shards.size() ? metadataOf(builder) : Metadata{{"format", "pt"}});
    }
    const Json index =
        Json::Object{{"metadata", Json::Object{{"total_size", total}}}, {"weight_map", std::move(weightMap)}};
    builder.appendBytes(builder.addFile("model.safetensors.index.json"), toText(index, true) + "\n");
    if (const std::set<std::string> names = builder.addCompanions("");
        !names.contains("config.json") && !names.contains("adapter_config.json"))
        builder.warn("no config.json lies beside the source; transformers needs one in the folder");
}

} // namespace shardscope::whole
