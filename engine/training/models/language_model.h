#pragma once

#include "engine/training/models/mixture.h"
#include "engine/training/state/model_state.h"

namespace shardscope::training {

/// This GPT-2 or Llama takes its parameters' names, shapes, order and ties from its family, with this rank's experts.
/// Its parameters take no memory, and have no values, until an Engine is given module() and initializer().
class LanguageModel {
public:
    LanguageModel(const RunConfig& config, const Cluster& cluster);
    ~LanguageModel();

    torch::nn::Module& module();
    /// The values follow transformers' distributions, and depend only on the seed and the parameter's name.
    Initializer initializer() const;
    /// Dropout and the balancing loss are for training only.
    void setTraining(bool training);
    /// A dense model has no router.
    Router* router();

    /// [sequences, length] token ids give [sequences, length, vocabulary].
    at::Tensor logits(const at::Tensor& tokens);
    /// Returns the mean cross-entropy of each of [sequences, length + 1] token ids after the first.
    at::Tensor loss(const at::Tensor& windows);

private:
    struct Network;
    std::shared_ptr<Network> m_network;
};

} // namespace shardscope::training
