#include "engine/formats/consolidated/ungathered.h"

#include "engine/formats/consolidated/consolidated.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::consolidated {
namespace {

/// ZeRO-3 leaves a parameter with the shape [0].
bool isPlaceholder(const Tensor& tensor) {
    return tensor.shape == Shape{0} && tensor.kind == TensorKind::Unknown &&
           (tensor.name.ends_with("weight") || tensor.name.ends_with("bias") ||
            tensor.name.find("lora_") != std::string::npos);
}

/// FSDP leaves a rank's piece of a matrix with one axis. Shorter names are matrices for sure only in transformers.
bool isFlattened(const Tensor& tensor, bool hasConfig) {
    static const RE2 matrix(R"((^|\.)(embed_tokens|embed_in|wte|wpe|(word|tok|position)_embeddings|lora_[AB](\.\w+)?))"
                            R"(\.weight$|(^|\.)_?flat_param(_\d+)?$)");
    static const RE2 matrixOfTransformers(R"((^|\.)(lm_head|([qkvo]|gate|up|down)_proj|c_attn)\.weight$)");
    return tensor.shape.size() == 1 && tensor.bestWeights() && isFloating(tensor.weightType()) &&
           (RE2::PartialMatch(tensor.name, matrix) ||
            (hasConfig && RE2::PartialMatch(tensor.name, matrixOfTransformers)));
}

std::string adviceFor(const Listing& listing) {
    const bool hasShards = std::ranges::any_of(listing.folders, [](const std::string& name) {
        return name.starts_with("global_step") || name.starts_with("pytorch_model_fsdp");
    });
    const auto tag =
        std::ranges::find_if(listing.folders, [](const std::string& name) { return name.starts_with("global_step"); });
    return fmt::format("The values are in the shards: merge {}, with --trainable-only for an adapter.",
                       tag != listing.folders.end() ? (listing.folder / *tag).string()
                       : hasShards                  ? listing.folder.string()
                                                    : "the run's sharded checkpoint");
}

} // namespace

void reportUngathered(LayoutBuilder& builder) {
    const bool hasConfig = builder.listing.has("config.json");
    std::vector<std::string> placeholders;
    std::vector<std::string> flattened;
    for (const Tensor& tensor : builder.tensors.all())
        if (isPlaceholder(tensor) || isFlattened(tensor, hasConfig))
            (isPlaceholder(tensor) ? placeholders : flattened).push_back(tensor.name);
    const std::string& file = builder.layout.files.front().name;
    const auto report = [&](std::string message, std::vector<std::string> names) {
        builder.report({.code = "placeholder",
                        .message = std::move(message),
                        .advice = adviceFor(builder.listing),
                        .file = file,
                        .tensors = std::move(names)});
    };
    if (!placeholders.empty())
        report(fmt::format("{} have the shape [0]: they are ungathered ZeRO-3 placeholders, without data",
                           counted(std::ssize(placeholders), "tensor")),
               placeholders);
    if (!flattened.empty())
        report(
            fmt::format("{} should be a matrix, and has one axis: FSDP or ZeRO-3 had not gathered it when it was saved",
                        joinFirst(flattened, 1)),
            flattened);
    const bool isForWeights =
        file.ends_with(".safetensors") || file.ends_with(".index.json") || file.find("model") != std::string::npos;
    const auto hasWeights = [](const Tensor& tensor) { return tensor.bestWeights() != nullptr; };
    if (isForWeights && builder.layout.whole() && std::ranges::none_of(builder.tensors.all(), hasWeights))
        report(fmt::format("{} holds no tensors, as when a ZeRO-3 or FSDP run saves without gathering them", file), {});
}

void checkModelCopies(LayoutBuilder& builder, const Listing& trainerFolder) {
    for (const std::string_view exported : exportedModelFiles) {
        const std::string name(exported);
        if (!trainerFolder.has(name))
            continue;
        if (builder.isExpected(name))
            return;
        Listing listing = trainerFolder;
        listing.chosen = name;
        // Only its weights are read, as the optimizer's files belong to the checkpoint itself.
        for (const char* other : {"optimizer.pt", "optimizer.bin", "scheduler.pt", "trainer_state.json"})
            listing.files.erase(other);
        const OpenOptions options;
        LayoutBuilder copy(std::move(listing), options, builder.task);
        read(copy);
        const auto fault = std::ranges::find(copy.layout.findings, Severity::Error, &Finding::severity);
        if (fault != copy.layout.findings.end())
            builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::damagedModelCopy),
                 .message = fmt::format("the shards are not affected, but the {} beside them is unusable: {}", name,
                                        fault->message),
                 .advice = adviceFor(trainerFolder),
                 .file = name});
        return;
    }
}

} // namespace shardscope::consolidated
