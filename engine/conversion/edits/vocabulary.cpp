#include "engine/conversion/edits/moments.h"
#include "engine/edits/arithmetic.h"
#include "engine/edits/rearrange.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/models/model_match.h"
#include "engine/storage/memory_store.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::editing {
namespace {

constexpr Index largestVocabulary = 1 << 26;

/// A model with several parts has the vocabulary in the config of its text model.
std::vector<std::string_view> vocabularyKeysOf(const Json& config) {
    std::vector<std::string_view> keys;
    for (const std::string_view key : {"text_config.vocab_size", "vocab_size"})
        if (configValue(config, key).isInteger())
            keys.push_back(key);
    return keys.empty() ? std::vector<std::string_view>{"vocab_size"} : keys;
}

Model withVocabulary(const Model& model, Index size) {
    std::string text = model.configFile.readText();
    for (const std::string_view key : vocabularyKeysOf(model.config))
        text = withConfigValue(std::move(text), key, size);
    Model changed = readModel(fileInMemory("config.json", text));
    changed.folder = model.folder;
    return changed;
}

/// These are the parameters whose shape the family derives from the size of the vocabulary.
std::vector<Tensor*> vocabularyOfFamily(Layout& layout) {
    const std::optional<ModelMatch> match = matchModel(layout);
    const std::optional<ModelSpec> other =
        match ? withVocabulary(*layout.model, largestVocabulary + 1).spec : std::nullopt;
    std::vector<Tensor*> tensors;
    for (std::size_t index = 0; other && index < match->entries.size(); ++index) {
        const ModelMatch::Entry& entry = match->entries[index];
        if (!entry.tensor || other->parameters[index].shape == entry.spec->shape)
            continue;
        tensors.push_back(&layout.tensors[entry.tensor - layout.tensors.data()]);
        for (const Tensor* copy : entry.tiedCopies)
            tensors.push_back(&layout.tensors[copy - layout.tensors.data()]);
    }
    return tensors;
}

/// The token embedding gives the size. Other tensors with that many rows count too, unless it is also a layer's width.
std::vector<Tensor*> vocabularyByNames(Layout& layout) {
    static const RE2 embedding(R"((?i)emb|(^|\.)(wte|shared)\.)");
    static const RE2 ofOtherThings(R"((?i)pos|(^|\.)wpe\.|type|segment|patch|rotary|norm|time|relative)");
    static const RE2 head(R"((?i)(^|\.)((lm_)?head|embed_out|output(_layer)?|final_linear|predictions(\.decoder)?))"
                          R"(\.(weight|bias)$)");
    const auto mayBeOfTokens = [](const Tensor& t) {
        return !t.shape.empty() && t.bestWeights() && !RE2::PartialMatch(t.name, ofOtherThings);
    };
    const auto isEmbedding = [&](const Tensor& t) {
        return mayBeOfTokens(t) && t.shape.size() == 2 && RE2::PartialMatch(t.name, embedding);
    };
    std::set<Index> sizes;
    for (const Tensor& tensor : layout.tensors)
        if (isEmbedding(tensor))
            sizes.insert(tensor.shape.front());
    const Json configured =
        layout.model ? configValue(layout.model->config, vocabularyKeysOf(layout.model->config).front()) : Json();
    if (configured.isInteger() && sizes.contains(configured.integer()))
        sizes = {configured.integer()};
    if (sizes.size() != 1)
        refuse("the names do not show which tensor is the token embedding. Give the model's config.json with --model, "
               "or name the tensors in an edits file");
    const Index size = *sizes.begin();
    const bool isAlsoWidth =
        std::ranges::any_of(layout.tensors, [&](const Tensor& t) { return t.shape.size() > 1 && t.shape[1] == size; });
    std::vector<Tensor*> tensors;
    for (Tensor& tensor : layout.tensors)
        if (mayBeOfTokens(tensor) && tensor.shape.front() == size &&
            (!isAlsoWidth || isEmbedding(tensor) || RE2::PartialMatch(tensor.name, head)))
            tensors.push_back(&tensor);
    return tensors;
}

void refuseAdaptedVocabulary(const Layout& layout, Index rows) {
    static const RE2 vocabulary(R"((^|\.)(embed_\w+|wte|lm_head|word_embeddings)$)");
    for (const Tensor& tensor : layout.tensors)
        if (const std::optional<AdapterPart> part = adapterPartOf(tensor.name);
            part && RE2::PartialMatch(part->module, vocabulary) && std::ranges::count(tensor.shape, rows) > 0)
            refuse("the adapter's {} has the vocabulary's size too; give --fold-lora first", tensor.name);
}

void resize(Editor& editor, Tensor& tensor, Index size, const FreshMoments& fresh) {
    const Index added = size - tensor.shape.front();
    Shape newRows = tensor.shape;
    newRows.front() = added;
    std::erase_if(tensor.contents, [](const Content& content) { return role::isCompressionState(content.role); });
    const std::optional<Operand> mean =
        added > 0 ? std::optional(meanRows(bestWeightsOf(tensor), added)) : std::nullopt;
    for (const Content& content : std::vector(tensor.contents)) {
        const Operand own(tensor, content);
        editor.replace(tensor, content.role,
                       !mean ? cropped(own, 0, {0, size})
                             : concatenated({own, role::isMoment(content.role) ? fresh.of(tensor, own, newRows)
                                                                               : roundedTo(*mean, content.dtype)},
                                            0));
    }
    tensor.shape.front() = size;
    tensor.split = nullptr;
}

} // namespace

void setVocabularySize(Editor& editor, Index size) {
    Layout& layout = editor.layout;
    changeSavedDicts(layout, [&](const py::Value& dict) {
        return dict.find("original_vocab_size") ? dict.with("original_vocab_size", size) : dict;
    });
    if (!layout.model)
        return;
    layout.model = std::make_shared<const Model>(withVocabulary(*layout.model, size));
    std::erase_if(layout.companions, [](const Companion& companion) { return companion.name == "config.json"; });
}

void resizeVocabulary(Editor& editor, const Edit& edit) {
    const Index size = *edit.size;
    if (size < 1 || size > largestVocabulary)
        refuse("a vocabulary has 1 to {} tokens, not {}", formatCount(largestVocabulary), size);
    editor.giveUpNamelessState();
    std::vector<Tensor*> tensors =
        edit.tensors.empty() ? vocabularyOfFamily(editor.layout) : editor.select(edit.tensors);
    if (tensors.empty())
        tensors = vocabularyByNames(editor.layout);
    editor.requirePlainValues(tensors);
    for (const Tensor* tensor : tensors) {
        if (elementsOf(tensor->shape) == 0 || tensor->shape.empty() || !tensor->bestWeights() ||
            !isFloating(tensor->weightType()) || tensor->shape.front() != tensors.front()->shape.front())
            refuse("{} of shape {} does not have a row of weights for each token", tensor->name,
                   formatShape(tensor->shape));
        requireKnownSplit(*tensor);
    }
    const Index before = tensors.front()->shape.front();
    refuseAdaptedVocabulary(editor.layout, before);
    const FreshMoments fresh(editor, {});
    for (Tensor* tensor : tensors)
        if (size != before)
            resize(editor, *tensor, size, fresh);
    setVocabularySize(editor, size);
    editor.pending().changesStructure |= size != before;
    editor.tell(fmt::format("resize the vocabulary from {} to {} tokens", formatCount(before), formatCount(size)),
                tensors);
}

} // namespace shardscope::editing
