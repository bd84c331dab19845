#pragma once

#include "engine/training/models/mixture.h"
#include "engine/training/state/model_state.h"

namespace shardscope::training {

/// GPT-2 or Llama, with Hugging Face's parameter names, shapes, order and ties. It holds only this rank's experts.
/// Its parameters take no memory, and have no values, until an Engine is given module() and initializer().
class LanguageModel {
public:
    LanguageModel(const RunConfig& config, const Cluster& cluster);
    ~LanguageModel();

    torch::nn::Module& module();
    /// transformers' distributions. Each parameter's values depend only on the seed and its name.
    Initializer initializer() const;
    /// Dropout and the balancing loss are for training only.
    void setTraining(bool training);
    /// Null for a dense model.
    Router* router();

    /// [sequences, length] token ids give [sequences, length, vocabulary].
    at::Tensor logits(const at::Tensor& tokens);
    /// The mean cross-entropy of each of [sequences, length + 1] token ids after the first.
    at::Tensor loss(const at::Tensor& windows);

private:
    struct Network;
    std::shared_ptr<Network> m_network;
};

} // namespace shardscope::training
