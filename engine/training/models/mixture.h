#pragma once

#include "engine/messages/events.h"
#include "engine/training/state/cluster.h"
#include "engine/training/state/model_parts.h"

namespace shardscope::training {

/// Routes each token to its top k experts. No token is dropped, and every rank runs every one of its experts
/// and enters the same collectives, even with no token for them.
class Router {
public:
    Router(const MoeConfig& config, const Communicator& world);

    /// The global numbers of this rank's experts start here.
    int firstExpert() const { return m_peers.rank() * localExperts(); }
    int localExperts() const { return m_config.experts / m_config.epSize; }
    bool holds(Index expert) const { return expert / localExperts() == m_peers.rank(); }
    /// Returns the number of a new layer.
    std::size_t addLayer();

    /// `tokens` is [count, width] and `gate` is [experts, width]. The balancing loss joins the backward pass unasked.
    at::Tensor mix(std::size_t layer, const at::Tensor& tokens, const at::Tensor& gate,
                   const std::vector<TensorFunction>& experts, const BlockLink& link);

    /// Returns the load of the training passes since the last call. All ranks must agree on `wanted`.
    std::optional<ExpertEvent> takeLoad(bool wanted);
    /// Evaluation does not count as load.
    bool training = true;

private:
    at::Tensor runExperts(const at::Tensor& sorted, const at::Tensor& load,
                          const std::vector<TensorFunction>& experts) const;

    MoeConfig m_config;
    Communicator m_world;
    /// These ranks together hold each expert once.
    Communicator m_peers;
    std::vector<std::vector<Index>> m_load;
    std::vector<at::Tensor> m_dropped;
};

} // namespace shardscope::training
