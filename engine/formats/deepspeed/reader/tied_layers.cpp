// Each stage that uses a tied layer has a copy of it. DeepSpeed keeps only the `tied_weight_attr` equal and does not
// record which that is, so the values decide what the copies of the other parameters are.

#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/layout/replicas.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope::deepspeed {
namespace {

/// Returns values from all over the tensor, or none if it cannot be read.
std::vector<float> sampleOf(TensorReader& reader, const Tensor& tensor, const Content& content) try {
    constexpr Index windows = 16;
    constexpr Index windowValues = 1024;
    const Index count = elementsOf(tensor.shape);
    std::vector<float> values;
    for (Index at = 0; at < count; at += std::max(windowValues, count / windows)) {
        const Range range{at, std::min(at + windowValues, count)};
        values.resize(values.size() + range.size());
        reader.read({tensor, content, 0}, range, &*(values.end() - range.size()));
    }
    return values;
} catch (const Error&) {
    return {};
}

/// Every tensor-parallel rank has all of such a tensor, so its replicas already stand for those ranks.
bool isCopiedByTensorRanks(const Tensor& tensor) {
    return tensor.split && tensor.split->kind != SplitKind::Axis && tensor.split->kind != SplitKind::Unknown;
}

class TieJoiner {
public:
    TieJoiner(Layout& layout, const std::set<std::string>& trainedKeys)
        : m_layout(layout), m_trainedKeys(trainedKeys), m_files(layout), m_reader(m_files) {}

    /// Sets `areSeparate` if several stages train a copy of their own.
    Tensor join(std::vector<Tensor> copies, bool& areSeparate) {
        const std::string key = layerNameOf(copies.front().name)->key;
        const bool isTheTiedWeight =
            key.ends_with("word_embeddings.weight") || (m_trainedKeys.size() == 1 && m_trainedKeys.contains(key));
        if (copies.size() == 1 || isTheTiedWeight || areEqual(copies))
            return joined(std::move(copies), Combine::Equal, false);
        const auto unused = std::ranges::stable_partition(copies, [&](const Tensor& copy) { return isUsed(copy); });
        areSeparate = unused.size() + 1 != copies.size();
        return joined(std::move(copies), Combine::First, areSeparate);
    }

private:
    bool areEqual(const std::vector<Tensor>& copies) {
        std::map<std::string, std::vector<float>> firstByRole;
        for (const Tensor& copy : copies) {
            for (const Content& content : copy.contents) {
                const std::vector<float> values = sampleOf(m_reader, copy, content);
                const auto isSame = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
                if (!values.empty() &&
                    !std::ranges::equal(firstByRole.try_emplace(content.role, values).first->second, values, isSame))
                    return false;
            }
        }
        return true;
    }

    /// A copy that never got a gradient is no part of the model, as a bias that only the output head adds.
    bool isUsed(const Tensor& copy) {
        // Megatron's head has no layer file and takes only the word embeddings, whatever a conversion left beside them.
        const std::string key = layerNameOf(copy.name)->key;
        const bool isForInputs = key == "position_embeddings.weight" || key == "tokentype_embeddings.weight" ||
                                 key.starts_with("word_embeddings.norm.");
        if (isForInputs && m_trainedKeys.contains("word_embeddings.weight") && !copy.find(role::weight))
            return false;
        const Content* variance = copy.find(role::expAvgSq);
        const std::vector<float> values = variance ? sampleOf(m_reader, copy, *variance) : std::vector<float>();
        return values.empty() || std::ranges::any_of(values, [](float value) { return value != 0; });
    }

    /// The layout keeps these weights as their stage's masters, so the ledger need not account for them.
    void markDuplicate(const Content& weights) {
        for (const Replica& replica : weights.replicas)
            for (const Part& part : replica)
                part.placement.forEachPiece([&](const Piece& piece) {
                    if (const Address& at = piece.address; at.record >= 0)
                        m_layout.files[at.file].records[at.record].slack = Record::Slack::Duplicate;
                });
    }

    Tensor joined(std::vector<Tensor> copies, Combine combine, bool areSeparate) {
        Tensor tensor = std::move(copies.front());
        const bool lacksWeights = !tensor.find(role::weight) && tensor.find(role::master);
        for (Tensor& copy : std::span(copies).subspan(1)) {
            if (copy.shape != tensor.shape)
                refuse("the pipeline stages hold {} in different shapes", tensor.name);
            for (Content& content : copy.contents) {
                // A use with a forward function has no layer file, and the file of another use holds another copy.
                if (content.role == role::weight && lacksWeights && combine == Combine::First) {
                    tensor.precision = content.dtype;
                    markDuplicate(content);
                } else if (!tensor.find(content.role)) {
                    tensor.contents.push_back(std::move(content));
                } else if (areSeparate || !isCopiedByTensorRanks(tensor)) {
                    Content& all = tensor.content(content.role, content.dtype);
                    if (all.dtype != content.dtype)
                        refuse("the pipeline stages hold {} ({}) in different types", tensor.name, content.role);
                    all.replicas.insert(all.replicas.end(), content.replicas.begin(), content.replicas.end());
                }
            }
        }
        if (combine == Combine::First && (areSeparate || !isCopiedByTensorRanks(tensor)))
            for (Content& content : tensor.contents)
                content.combine = Combine::First;
        return tensor;
    }

    Layout& m_layout;
    const std::set<std::string>& m_trainedKeys;
    SourceFiles m_files;
    TensorReader m_reader;
};

} // namespace

std::vector<Tensor> joinTiedLayers(Reading& reading, std::vector<Tensor> copies) {
    std::vector<std::string> order;
    std::map<std::string, std::vector<Tensor>> byName;
    std::map<std::string, std::set<std::string>> trainedKeys;
    for (Tensor& copy : copies) {
        if (const LayerName name = *layerNameOf(copy.name); copy.kind == TensorKind::Trainable)
            trainedKeys[name.tie].insert(name.key);
        if (!byName.contains(copy.name))
            order.push_back(copy.name);
        std::vector<Tensor>& same = byName[copy.name];
        same.push_back(std::move(copy));
    }
    std::vector<Tensor> tensors;
    std::vector<std::string> separate;
    for (const std::string& name : order) {
        bool areSeparate = false;
        tensors.push_back(TieJoiner(reading.builder.layout, trainedKeys[layerNameOf(name)->tie])
                              .join(std::move(byName.at(name)), areSeparate));
        if (areSeparate)
            separate.push_back(name);
    }
    if (!separate.empty())
        reading.builder.report(
            {.severity = Severity::Note,
             .code = std::string(finding::stageCopies),
             .message = fmt::format("each pipeline stage that uses the tied layer has its own {}", joinFirst(separate)),
             .advice = "A TiedLayerSpec ties only its tied_weight_attr. Only a pipeline with as many stages that use "
                       "the layer keeps all copies.",
             .tensors = separate});
    return tensors;
}

} // namespace shardscope::deepspeed
