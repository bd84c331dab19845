// This finds out which model a trainer's checkpoint holds, and gives it the form that transformers loads.

#include "engine/formats/megatron/pretrained.h"

#include "engine/edits/rearrange.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/neox_config.h"
#include "engine/formats/megatron/args.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/names.h"
#include "engine/models/mapping.h"
#include "engine/storage/memory_store.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::megatron {
namespace {

/// What a checkpoint says about its model, in the terms of the families' mappings.
struct Origin {
    const Family* trainer = nullptr;
    Json args = Json::Object();
    std::function<std::string(const std::string&)> plainNameOf;
    /// The rows include the padding, and the size is empty unless the files record it.
    Index rows = 0;
    std::optional<Index> vocabulary;
};

Index rowsOf(const Layout& layout, const Origin& origin, std::string_view name) {
    const auto found =
        std::ranges::find_if(layout.tensors, [&](const Tensor& t) { return origin.plainNameOf(t.name) == name; });
    return found == layout.tensors.end() || found->shape.empty() ? 0 : found->shape.front();
}

Origin originInCore(const Layout& layout) {
    Origin origin{&coreFamily(), modelArgsOf(plainArgsOf(layout.state.other["args"])), plainNameOf};
    origin.rows = rowsOf(layout, origin, embeddingName);
    origin.vocabulary = vocabularyOf(layout, origin.rows);
    // Earlier releases gave this tokenizer one more token than the arg says.
    if (!layout.model && origin.vocabulary && origin.args["tokenizer_type"] == Json("NullTokenizer") &&
        origin.args.find("vocab_extra_ids") && !origin.args.find("null_tokenizer_eod_id"))
        origin.vocabulary = std::min(*origin.vocabulary + 1, origin.rows);
    // A run whose sequences fit the config's window needs none.
    if (const Json& window = layout.model ? layout.model->config["sliding_window"] : Json();
        window.isInteger() && origin.args["sliding_window"].isNull() && origin.args["seq_length"].isInteger() &&
        origin.args["seq_length"].integer() <= window.integer() && layout.model->config["use_sliding_window"].isNull())
        origin.args.set("sliding_window", window);
    return origin;
}

/// A pipeline numbers all its layers, even those without parameters. The mappings number only the blocks.
Origin originInPipeline(const Layout& layout, const Family& trainer) {
    static const RE2 numbered(R"((?:tied_modules\.embed|(?:sequential\.)?(\d+))\.(.*))");
    std::map<std::string, std::size_t, decltype(&naturalLess)> blocks(naturalLess);
    for (const Tensor& tensor : layout.tensors)
        if (std::string number;
            tensor.name.ends_with(".query_key_value.weight") && RE2::FullMatch(tensor.name, numbered, &number))
            blocks[number];
    for (std::size_t position = 0; auto& [number, block] : blocks)
        block = position++;
    Origin origin{&trainer, plainArgsOf(layout.state.other["args"]), [&trainer, blocks](const std::string& name) {
                      std::string number, rest;
                      if (!RE2::FullMatch(name, numbered, &number, &rest))
                          return name;
                      return trainer.plainNameOf(
                          blocks.contains(number) ? fmt::format("layers.{}.{}", blocks.at(number), rest) : rest);
                  }};
    origin.rows = rowsOf(layout, origin, "word_embeddings.weight");
    origin.vocabulary = stepOf(layout.state.other["checkpoint_info"]["original_vocab_size"]);
    return origin;
}

Origin originInBloom(const Layout& layout, const Family& trainer) {
    Origin origin = originInPipeline(layout, trainer);
    if (origin.args["position_embedding_type"] == Json(3))
        origin.args.set("position_embedding_type", "alibi");
    if (origin.args["openai_gelu"] == Json(true))
        origin.args.set("bias_gelu_fusion", true);
    return origin;
}

/// GPT-NeoX saves a few sizes as args, and the rest in the config files that it copies into the checkpoint.
Origin originInNeoX(const Layout& layout, const Family& trainer) {
    Origin origin = originInPipeline(layout, trainer);
    const Json settings = deepspeed::neoxSettingsIn(layout.folder);
    if (!settings.find("num_layers")) {
        origin.args = Json::Object();
        return origin;
    }
    origin.args = trainer.absentArgs;
    for (const auto& [key, value] : settings.object())
        origin.args.set(key, value);
    if (origin.args["num_kv_heads"].isNull())
        origin.args.set("num_kv_heads", origin.args["num_attention_heads"]);
    origin.args.set("intermediate_size", rowsOf(layout, origin, "layers.0.mlp.dense_h_to_4h.weight"));
    static const RE2 otherKind(R"re("(?:sparse_fixed|sparse_variable|bigbird|bslongformer|local)")re");
    origin.args.set("sparse_attention", RE2::PartialMatch(toText(settings["attention_config"]), otherKind));
    return origin;
}

std::optional<Origin> originOf(const Layout& layout) {
    if (hasOwnNames(layout))
        return originInCore(layout);
    for (const auto& [name, read] : {std::pair("BLOOM trainer", &originInBloom), {"GPT-NeoX trainer", &originInNeoX}}) {
        const Family& trainer = familyNamed(name);
        const RE2 detect(trainer.detect);
        if (std::ranges::any_of(layout.tensors, [&](const Tensor& t) { return RE2::FullMatch(t.name, detect); }))
            return read(layout, trainer);
    }
    return std::nullopt;
}

std::shared_ptr<const Model> modelOf(const Layout& layout, Origin origin) {
    if (layout.model) {
        requireSameFunction(origin.args, *layout.model, *origin.trainer);
        return layout.model;
    }
    if (!origin.args.find("num_layers") || !origin.args.find("hidden_size"))
        return nullptr;
    origin.args.set("vocab_size", origin.vocabulary.value_or(origin.rows));
    Json config = configFor(origin.args, *origin.trainer);
    config.set("dtype", "float32");
    // Without these, transformers would take the special tokens of the family's first release.
    for (const char* key : {"bos_token_id", "eos_token_id"})
        config.set(key, {});
    return modelInMemory(config, tokenizerFolderOf(layout));
}

void accountForVocabulary(Layout& layout, const Origin& origin, bool isDerived) {
    const Index size = layout.model->spec->settings["vocab_size"].integer();
    const Index most = vocabularyStepOf(layout.state.other["args"], layout.topology.tp);
    const bool isOfRun = !origin.args["num_layers"].isNull();
    if (origin.vocabulary ? size < *origin.vocabulary : isOfRun && origin.rows - size >= most)
        layout.findings.push_back(
            {.severity = Severity::Warning,
             .code = std::string(finding::unreadWeights),
             .message = fmt::format("the rows of the vocabulary from {} to {}, which the config lacks",
                                    formatCount(size), formatCount(origin.vocabulary.value_or(origin.rows)))});
    if (!isDerived)
        return;
    layout.findings.push_back(
        {.severity = Severity::Warning,
         .code = "derived_config",
         .message =
             fmt::format("config.json follows from the run's args, which do not record the special tokens{}; --model "
                         "takes the published config with its tokenizer",
                         origin.vocabulary ? ""
                                           : fmt::format(" or how many of the {} rows of the vocabulary are padding",
                                                         formatCount(origin.rows)))});
}

} // namespace

std::shared_ptr<const Model> modelInMemory(const Json& config, Location folder) {
    Model model = readModel(fileInMemory("config.json", toText(config, true) + "\n"));
    model.folder = std::move(folder);
    return std::make_shared<const Model>(std::move(model));
}

std::shared_ptr<const Model> modelOf(const Layout& layout) {
    return modelOf(layout, originInCore(layout));
}

std::optional<Layout> inTransformersForm(const Layout& source) {
    const std::optional<Origin> origin = originOf(source);
    const std::shared_ptr<const Model> model = origin ? modelOf(source, *origin) : nullptr;
    const auto lacksRule = [](const Finding& finding) { return finding.code == finding::missingRule; };
    if (!model || std::ranges::any_of(source.findings, lacksRule))
        return std::nullopt;
    Layout layout = source;
    layout.model = model;
    layout = mappedToTransformers(std::move(layout), *origin->trainer, origin->plainNameOf);
    accountForVocabulary(layout, *origin, !source.model);
    layout.topology = {.dp = source.topology.dp};
    return layout;
}

Layout comparableWith(const Layout& other, Layout layout) {
    const Tensor* theirs = other.find(embeddingName);
    const Index rows = theirs && !theirs->shape.empty() ? theirs->shape.front() : 0;
    const bool isPadding = vocabularyOf(other, rows).has_value();
    for (Tensor& tensor : layout.tensors) {
        tensor.name = plainNameOf(tensor.name);
        if (!isPadding || !isVocabulary(tensor.name) || tensor.shape.empty() || tensor.shape.front() <= rows ||
            vocabularyOf(layout, tensor.shape.front()) != vocabularyOf(other, rows))
            continue;
        for (Content& content : tensor.contents)
            content = cropped({tensor, content}, 0, {0, rows}).content();
        tensor.shape.front() = rows;
    }
    return layout;
}

} // namespace shardscope::megatron
