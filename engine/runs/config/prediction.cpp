#include "engine/runs/config/prediction.h"

#include "engine/runs/config/config_reader.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace shardscope {
namespace {

/// Sizes are summed as doubles, so that an absurd config gives an absurd figure and no overflow.
Index rounded(double bytes) {
    return static_cast<Index>(std::min(bytes + 0.5, 9e18));
}

/// All counts are of elements, and all but `all` cover only the experts that one rank holds.
struct ParameterCounts {
    double all = 0;
    double dense = 0;
    double experts = 0;
    double largestTensor = 0;
    double largestBlock = 0;
    double lastBlock = 0;
    /// Stage 3 keeps small parameters, and those of no block, gathered throughout a step.
    double resident = 0;
    /// Parameters in `non_freeze` groups are never compressed.
    double uncompressed = 0;
    /// The others are compressed in units, each of which is padded.
    double padded = 0;
    double units = 0;
};

ParameterCounts countParameters(const RunConfig& config) {
    const Index alignment = config.ranks * std::lcm<Index>(config.ranks, 8);
    ParameterCounts counts;
    std::map<Index, double> blocks;
    for (const ModelSpec spec = modelSpecOf(config); const ParameterSpec& parameter : spec.parameters) {
        const auto elements = static_cast<double>(elementsOf(parameter.shape));
        counts.all += elements;
        if (parameter.expert >= config.moe.experts / config.moe.epSize)
            continue;
        (parameter.expert < 0 ? counts.dense : counts.experts) += elements;
        const bool resident =
            parameter.layer < 0 || elementsOf(parameter.shape) <= config.zero.paramPersistenceThreshold;
        (resident ? counts.resident : blocks[parameter.layer]) += elements;
        counts.largestTensor = std::max(counts.largestTensor, elements);
        if (const std::size_t group = config.optimizer.groupOf(parameter.name);
            group > 0 && config.optimizer.groups[group - 1].nonFreeze) {
            counts.uncompressed += elements;
        } else {
            counts.padded += static_cast<double>(roundUp(elementsOf(parameter.shape), alignment));
            ++counts.units;
        }
    }
    for (const auto& [layer, elements] : blocks)
        counts.largestBlock = std::max(counts.largestBlock, elements);
    counts.lastBlock = blocks[config.model.layers - 1];
    if (config.optimizer.kind == OptimizerKind::OneBitLamb) {
        counts.padded = static_cast<double>(roundUp(rounded(counts.dense), alignment));
        counts.units = 1;
    }
    return counts;
}

/// Returns what autograd keeps of one micro-batch.
double activationBytes(const RunConfig& config) {
    const ModelConfig& model = config.model;
    const Index queries = model.heads * model.headWidth;
    const Index attention = 2 * queries + 2 * model.keyValueHeads * model.headWidth;
    const bool gpt2 = model.family == ModelFamily::Gpt2;
    const Index mlp = (gpt2 ? 2 : 4) * model.mlpWidth;
    double blocks = 0;
    double largest = 0;
    for (Index layer = 0; layer < model.layers; ++layer) {
        const Index routed = config.moe.inLayer(layer) ? config.moe.topK * (mlp + 2 * model.width) : mlp;
        const auto block = static_cast<double>((gpt2 ? 4 : 6) * model.width + attention + routed);
        blocks += config.activationCheckpointing ? static_cast<double>(model.width) : block;
        largest = std::max(largest, block);
    }
    const double width = bytesOf(config.precision);
    const double kept = (blocks + 2 * static_cast<double>(model.width)) * width;
    // The backward pass starts with the log-probabilities and two gradients of their size, in fp32.
    const double head = 12 * static_cast<double>(model.vocabulary);
    const double recomputed = config.activationCheckpointing ? largest * width : 0;
    const double gradients = static_cast<double>(2 * model.mlpWidth) * width;
    return (kept + std::max(head, recomputed + gradients)) * static_cast<double>(config.batch.micro) *
           static_cast<double>(config.data.sequenceLength);
}

class Predictor {
public:
    explicit Predictor(const RunConfig& config)
        : m_config(config), m_counts(countParameters(config)), m_stage(config.zero.stage), m_ranks(config.ranks),
          m_replicas(m_ranks / config.moe.epSize), m_weight(bytesOf(config.precision)),
          m_gradient(bytesOf(config.gradientPrecision)), m_held(m_counts.dense + m_counts.experts),
          m_share(m_counts.dense / m_ranks + m_counts.experts / m_replicas) {}

    MemoryPrediction memory() const {
        const double weights = (m_stage == 3 ? m_share : m_held) * m_weight;
        const double gradients = (m_stage >= 2 ? m_share : m_held) * m_gradient;
        const double state = weights + gradients + optimizerBytes() + errorBytes();
        const double activations = activationBytes(m_config);
        MemoryPrediction memory{rounded(weights), rounded(gradients), rounded(optimizerBytes()),
                                rounded(errorBytes() + gatheredBytes() + bucketBytes()), rounded(activations)};
        // Buckets fill as activations are freed, and the embedding's gradient comes in full.
        const double gradient = m_counts.largestTensor * m_weight;
        const double backward = std::max(activations + gradient, activations / 2 + gradient + bucketBytes());
        memory.phases = {{"forward", rounded(state + gatheredBytes() + activations)},
                         {"backward", rounded(state + gatheredBytes() + backward)},
                         {"step", rounded(state + upcastBytes())}};
        memory.peak = std::ranges::max(memory.phases, {}, &PhaseMemory::bytes).bytes;
        return memory;
    }

    double plainTraffic() const {
        // A ring's reduce-scatter or all-gather sends all but the rank's own share.
        const double ring = m_held - m_share;
        const auto passes = static_cast<double>(m_config.batch.accumulation);
        const double gradients = ring * m_gradient * (m_stage == 0 ? 2 : m_stage == 1 ? 1 : passes);
        if (m_stage < 3)
            return gradients + (m_stage == 0 ? 0 : ring * m_weight);
        // Blocks are gathered for each pass, but the last stays gathered from the forward pass into the backward one.
        const double gathered = m_counts.resident + passes * (2 * (m_held - m_counts.resident) - m_counts.lastBlock);
        return gradients + gathered * m_weight * (m_ranks - 1) / m_ranks;
    }

    double compressedTraffic() const {
        const double others = (m_ranks - 1) / m_ranks;
        const double oneWay = others * m_counts.padded / 8 + (m_ranks - 1) * 4 * m_counts.units;
        const double plain = others * m_counts.uncompressed * m_gradient;
        return m_stage == 0 ? 2 * (oneWay + plain) : 2 * oneWay + plain + others * m_held * m_weight;
    }

    double parameters() const { return m_counts.all; }

    double checkpointBytes() const {
        const double errors = m_config.optimizer.compresses() ? 4 * (m_ranks + 1) * m_counts.padded : 0;
        const double masters = m_stage == 0 && m_weight == 4 ? 0 : 4;
        return m_counts.all * ((m_stage == 3 ? 0 : m_weight) + masters + 8) + errors;
    }

private:
    double optimizerBytes() const {
        const OptimizerKind kind = m_config.optimizer.kind;
        const double owned = m_stage == 0 ? m_held : m_share;
        // fp32 weights are their own masters.
        const double masters = m_weight == 4 ? 0 : 4 * owned;
        const bool thirdMoment = kind == OptimizerKind::OneBitLamb || kind == OptimizerKind::ZeroOneAdam;
        const double momentum = m_config.optimizer.compresses() ? m_held : owned;
        return masters + 4 * momentum + 4 * owned + (thirdMoment ? 4 * owned : 0);
    }

    /// One bucket travels while the next fills.
    double bucketBytes() const {
        const double bucket = std::max(static_cast<double>(m_config.zero.reduceBucketSize), m_counts.largestTensor);
        return m_stage >= 2 ? std::min(m_held, 2 * bucket) * m_gradient : 0;
    }

    /// One block is gathered while another computes.
    double gatheredBytes() const {
        return m_stage == 3 ? (m_counts.resident + 2 * m_counts.largestBlock) * m_weight : 0;
    }

    /// Compression keeps worker errors, server errors and the packed bits.
    double errorBytes() const {
        return m_config.optimizer.compresses() ? m_counts.padded * (4 + 4 / m_ranks + 1.0 / 8) : 0;
    }

    /// A step by groups upcasts inside its kernel.
    double upcastBytes() const {
        return m_config.moe.experts == 0 || m_gradient == 4 || m_config.moe.stepByGroup ? 0 : 4 * m_share;
    }

    const RunConfig& m_config;
    ParameterCounts m_counts;
    int m_stage;
    double m_ranks;
    /// This many ranks hold the same experts.
    double m_replicas;
    /// An element of a weight and of a gradient takes this many bytes.
    double m_weight;
    double m_gradient;
    /// The rank computes with `m_held` elements, and its partition has `m_share` of them.
    double m_held;
    double m_share;
};

} // namespace

Prediction predict(const RunConfig& config) {
    const Predictor predictor(config);
    Prediction prediction{.zeroStage = config.zero.stage,
                          .parameters = rounded(predictor.parameters()),
                          .tokensPerStep = rounded(static_cast<double>(config.batch.total) *
                                                   static_cast<double>(config.data.sequenceLength)),
                          .memory = predictor.memory(),
                          .bytesPerStep = rounded(predictor.plainTraffic()),
                          .checkpointBytes = rounded(predictor.checkpointBytes())};
    if (config.optimizer.compresses())
        prediction.compressedBytesPerStep = rounded(predictor.compressedTraffic());
    return prediction;
}

std::string describe(const RunConfig& config) {
    constexpr std::array optimizers{"Adam", "AdamW", "LAMB", "1-bit Adam", "1-bit LAMB", "0/1 Adam"};
    const std::string experts =
        config.moe.experts > 0 ? fmt::format(" with {} experts at EP {}", config.moe.experts, config.moe.epSize) : "";
    const std::string model = config.model.family == ModelFamily::External
                                  ? (config.model.pretrained / "").parent_path().filename().string()
                                  : familyOf(nameOf(config.model.family))->name;
    return fmt::format("{}{}, {}, ZeRO-{}, {}", model, experts,
                       optimizers[static_cast<std::size_t>(config.optimizer.kind)], config.zero.stage,
                       nameOf(config.precision));
}

} // namespace shardscope
