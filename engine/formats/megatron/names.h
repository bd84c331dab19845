#pragma once

// Megatron's local layers and Transformer Engine's hold the same parameters under other names, and in another order.

#include "engine/layout/layout.h"
#include "engine/models/family.h"

namespace shardscope::megatron {

inline constexpr std::string_view embeddingName = "embedding.word_embeddings.weight";
inline constexpr std::string_view headName = "output_layer.weight";
inline constexpr std::string_view decoderLayers = "decoder.layers.";
inline constexpr std::string_view extraStateKey = "_extra_state";

const Family& coreFamily();
/// Gives the name that the local layers have for a tensor.
std::string plainNameOf(const std::string& name);
bool isVocabulary(std::string_view name);
/// The optimizer holds all tensors but these.
bool isBuffer(std::string_view name);

/// A name with the numbers of its layer and its expert taken out.
struct NumberedName {
    /// The stack ends with "layers.", and is empty outside the layers.
    std::string stack;
    std::optional<Index> layer;
    /// For an expert, this is the text before "local_experts.".
    std::string experts;
    std::optional<Index> expert;
    std::string rest;

    static NumberedName of(std::string_view name);
    std::string text() const;
};

/// The classes that a run builds its layers from.
struct LayerImpl {
    bool isTransformerEngine = true;
    /// Transformer Engine can hold a rank's experts in one module, as weight0, weight1 and so on.
    bool groupsExperts = true;
    /// Only the local layers, and early releases, cut the projections to latent attention's ranks.
    bool cutsLatents = false;

    static LayerImpl local() { return {false, false, true}; }
};

/// Which norms Transformer Engine fuses depends on the model's other tensors.
class Speller {
public:
    explicit Speller(const std::vector<const Tensor*>& tensors);

    std::string nameIn(const LayerImpl& impl, const std::string& name) const;
    /// The local layers save torch_dist under Transformer Engine's names for a dense model, even if it has experts.
    std::string localDistNameOf(const std::string& name) const;

private:
    bool m_hasLatents = false;
    std::set<Index> m_layersWithExperts;
};

/// Gives a rank's own key for a name that Speller has spelt. Its numbers count from the rank's first layer and expert.
std::string keyOnRank(const std::string& name, const LayerImpl& impl, Index firstLayer, Index firstExpert);

/// Spelt names sort by this as `named_parameters()` lists them. A module that a plain GPTModel lacks gives nothing.
std::optional<std::array<Index, 6>> placeInModel(const std::string& name, const LayerImpl& impl);

} // namespace shardscope::megatron
