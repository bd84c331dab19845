#include "engine/training/models/mixture.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

namespace shardscope::training {
namespace {

std::vector<Index> listOf(const at::Tensor& counts) {
    const at::Tensor flat = counts.contiguous();
    return {flat.data_ptr<Index>(), flat.data_ptr<Index>() + flat.numel()};
}

/// Sends `out[r]` rows to rank r, and returns the `in[r]` rows from each.
at::Tensor sendRows(const Communicator& peers, const at::Tensor& rows, const at::Tensor& out, const at::Tensor& in) {
    const Index width = rows.size(1);
    at::Tensor received = rows.new_empty({in.sum().item<Index>(), width});
    peers.run({Collective::Kind::AllToAll, rows.contiguous().view(-1), listOf(out.mul(width)), received.view(-1),
               listOf(in.mul(width))},
              Purpose::Other);
    return received;
}

at::Tensor exchange(const Communicator& peers, const at::Tensor& rows, const at::Tensor& out, const at::Tensor& in) {
    if (peers.size() == 1)
        return rows;
    return withGradient(
        rows, [&](const at::Tensor& given) { return sendRows(peers, given, out, in); },
        [=](const at::Tensor& gradient) { return sendRows(peers, gradient, in, out); });
}

/// Rows lie in runs of counts[a][b], ordered by a; returns them ordered by b.
at::Tensor transposeRuns(const at::Tensor& rows, const at::Tensor& counts) {
    if (counts.size(0) == 1 || counts.size(1) == 1)
        return rows;
    const std::vector<at::Tensor> runs = rows.split_with_sizes(listOf(counts));
    std::vector<at::Tensor> reordered;
    for (Index b = 0; b < counts.size(1); ++b)
        for (Index a = 0; a < counts.size(0); ++a)
            reordered.push_back(runs[a * counts.size(1) + b]);
    return at::cat(reordered);
}

} // namespace

Router::Router(const MoeConfig& config, const Communicator& world)
    : m_config(config), m_world(world), m_peers(world.split(world.rank() / config.epSize)) {}

std::size_t Router::addLayer() {
    m_load.emplace_back(m_config.experts);
    return m_load.size() - 1;
}

at::Tensor Router::runExperts(const at::Tensor& sorted, const at::Tensor& load,
                              const std::vector<TensorFunction>& experts) const {
    // Both are [peer, local expert].
    const at::Tensor outgoing = load.view({m_peers.size(), localExperts()});
    const at::Tensor one = load.new_ones({m_peers.size()});
    const at::Tensor incoming = sendRows(m_peers, outgoing, one, one);

    const at::Tensor arrived = transposeRuns(exchange(m_peers, sorted, outgoing.sum(1), incoming.sum(1)), incoming);
    std::vector<at::Tensor> batches = arrived.split_with_sizes(listOf(incoming.sum(0)));
    for (std::size_t expert = 0; expert < batches.size(); ++expert)
        batches[expert] = experts[expert](batches[expert]);
    return exchange(m_peers, transposeRuns(at::cat(batches), incoming.t()), incoming.sum(1), outgoing.sum(1));
}

at::Tensor Router::mix(std::size_t layer, const at::Tensor& tokens, const at::Tensor& gate,
                       const std::vector<TensorFunction>& experts, const BlockLink& link) {
    const Index count = tokens.size(0);
    const Index width = tokens.size(1);
    const Index k = m_config.topK;
    const at::Tensor probabilities = tokens.to(at::kFloat).mm(gate.to(at::kFloat).t()).softmax(1);
    auto [weights, chosen] = probabilities.topk(k, 1);
    // A single weight stays as it is, or the gate would get no gradient.
    if (k > 1)
        weights = weights.div(weights.sum(1, true));
    const at::Tensor order = chosen.view(-1).argsort(/*stable=*/true, 0, false);
    const at::Tensor load = chosen.view(-1).bincount({}, m_config.experts);
    const at::Tensor hostLoad = load.cpu();

    const at::Tensor copies = tokens.unsqueeze(1).expand({count, k, width}).reshape({count * k, width});
    const at::Tensor results = runExperts(copies.index_select(0, order), hostLoad, experts);
    at::Tensor mixed = results.index_select(0, order.argsort())
                           .view({count, k, width})
                           .mul(weights.to(tokens.scalar_type()).unsqueeze(2))
                           .sum(1);
    if (!training)
        return mixed;

    // This is the Switch Transformer's loss, which is 1 when the load is even.
    const at::Tensor balance =
        probabilities.mean(0).dot(load.to(at::kFloat)).mul(m_config.experts / static_cast<double>(count * k));
    if (!link.recomputing) {
        m_dropped.push_back(balance.detach());
        for (int expert = 0; expert < m_config.experts; ++expert)
            m_load[layer][expert] += hostLoad.data_ptr<Index>()[expert];
    }
    const double slope = m_config.lossCoefficient * link.lossFactor;
    return mixed.add(withGradient(
        balance, [&](const at::Tensor&) { return tokens.new_zeros({}); },
        [slope](const at::Tensor& gradient) { return gradient.new_full({}, slope, at::kFloat); }));
}

std::optional<ExpertEvent> Router::takeLoad(bool wanted) {
    std::optional<ExpertEvent> event;
    if (wanted) {
        std::vector<double> totals{at::stack(m_dropped).mean().item<double>() / m_world.size()};
        for (const std::vector<Index>& layer : m_load)
            totals.insert(totals.end(), layer.begin(), layer.end());
        totals = m_world.sum(std::move(totals));
        event = {.balancingLoss = totals.front()};
        for (auto layer = totals.begin() + 1; layer != totals.end(); layer += m_config.experts)
            event->tokens.emplace_back(layer, layer + m_config.experts);
    }
    m_dropped.clear();
    m_load.assign(m_load.size(), std::vector<Index>(m_config.experts));
    return event;
}

} // namespace shardscope::training
