#include "engine/training/models/language_model.h"

#include "engine/training/state/block.h"
#include "engine/training/state/seeds.h"

#include <ATen/CPUGeneratorImpl.h>

#include <numbers>

namespace shardscope::training {
namespace {

using torch::nn::Module;

/// Modules are only the tree of names here; the layers below are closures over their parameters.
Module& child(Module& parent, const std::string& name) {
    return *parent.register_module(name, std::make_shared<Module>());
}

at::Tensor parameter(Module& owner, const std::string& name, at::IntArrayRef shape) {
    return owner.register_parameter(name, at::zeros({}).expand(shape).detach());
}

/// The angle of each position for each pair of a head's dimensions.
at::Tensor rotaryAngles(const ModelConfig& model, Index positions) {
    const at::Tensor exponents = at::arange(0, model.headWidth, 2, at::kFloat) / model.headWidth;
    at::Tensor frequencies = at::pow(model.ropeTheta, exponents).reciprocal();
    if (const auto& scaling = model.ropeScaling) {
        // Slow rotations are stretched by the factor, fast ones are kept, and those between are blended.
        const at::Tensor turns = frequencies * scaling->originalPositions / (2 * std::numbers::pi);
        const at::Tensor kept =
            ((turns - scaling->lowFrequencyFactor) / (scaling->highFrequencyFactor - scaling->lowFrequencyFactor))
                .clamp(0, 1);
        frequencies = at::lerp(frequencies / scaling->factor, frequencies, kept);
    }
    return at::outer(at::arange(positions, at::kFloat), frequencies);
}

/// Makes the layers of one model.
class Layers {
public:
    Layers(const RunConfig& config, const Cluster& cluster) : model(config.model), moe(config.moe) {
        if (moe.experts > 0)
            router.emplace(moe, cluster.world());
    }

    bool gpt2() const { return model.family == ModelFamily::Gpt2; }
    at::Tensor dropout(const at::Tensor& x, double rate) const { return at::dropout(x, rate, training); }

    TensorFunction norm(Module& parent, const std::string& name) const {
        Module& self = child(parent, name);
        const at::Tensor weight = parameter(self, "weight", {model.width});
        if (gpt2())
            return [this, weight, bias = parameter(self, "bias", {model.width})](const at::Tensor& x) {
                return at::layer_norm(x, {model.width}, weight, bias, model.normEpsilon);
            };
        return
            [this, weight](const at::Tensor& x) { return at::rms_norm(x, {model.width}, weight, model.normEpsilon); };
    }

    /// GPT-2's Conv1D keeps its weight as [in, out].
    TensorFunction linear(Module& parent, const std::string& name, Index in, Index out, bool biased) const {
        Module& self = child(parent, name);
        const at::Tensor weight = gpt2() ? parameter(self, "weight", {in, out}) : parameter(self, "weight", {out, in});
        return [this, weight, bias = biased ? parameter(self, "bias", {out}) : at::Tensor()](const at::Tensor& x) {
            return at::linear(x, gpt2() ? weight.t() : weight, bias);
        };
    }

    TensorFunction attention(Module& self) {
        if (gpt2()) {
            const TensorFunction input = linear(self, "c_attn", model.width, 3 * model.width, true);
            const TensorFunction output = linear(self, "c_proj", model.width, model.width, true);
            return [this, input, output](const at::Tensor& x) {
                const std::vector<at::Tensor> parts = input(x).chunk(3, -1);
                return output(attend(heads(parts[0]), heads(parts[1]), heads(parts[2])));
            };
        }
        const Index queries = model.heads * model.headWidth;
        const Index keys = model.keyValueHeads * model.headWidth;
        const TensorFunction query = linear(self, "q_proj", model.width, queries, model.attentionBias);
        const TensorFunction key = linear(self, "k_proj", model.width, keys, model.attentionBias);
        const TensorFunction value = linear(self, "v_proj", model.width, keys, model.attentionBias);
        const TensorFunction output = linear(self, "o_proj", queries, model.width, model.attentionBias);
        return [this, query, key, value, output](const at::Tensor& x) {
            const at::Tensor rotatedQueries = rotate(heads(query(x)));
            const at::Tensor rotatedKeys = rotate(heads(key(x)));
            return output(attend(rotatedQueries, rotatedKeys, heads(value(x))));
        };
    }

    TensorFunction mlp(Module& self) const {
        if (gpt2()) {
            const TensorFunction up = linear(self, "c_fc", model.width, model.mlpWidth, true);
            const TensorFunction down = linear(self, "c_proj", model.mlpWidth, model.width, true);
            return [this, up, down](const at::Tensor& x) { return down(activate(up(x))); };
        }
        const TensorFunction gate = linear(self, "gate_proj", model.width, model.mlpWidth, model.mlpBias);
        const TensorFunction up = linear(self, "up_proj", model.width, model.mlpWidth, model.mlpBias);
        const TensorFunction down = linear(self, "down_proj", model.mlpWidth, model.width, model.mlpBias);
        return [this, gate, up, down](const at::Tensor& x) { return down(activate(gate(x)) * up(x)); };
    }

    /// With the names of DeepSpeed's MoE layer.
    TensorFunction mixture(Module& parent, const BlockLink& link) {
        Module& self = child(parent, "deepspeed_moe");
        const at::Tensor gate = parameter(child(child(self, "gate"), "wg"), "weight", {moe.experts, model.width});
        Module& list = child(child(self, "experts"), "deepspeed_experts");
        std::vector<TensorFunction> experts;
        for (int local = 0; local < router->localExperts(); ++local)
            experts.push_back(mlp(child(list, std::to_string(router->firstExpert() + local))));
        return [this, gate, experts, &link, layer = router->addLayer()](const at::Tensor& x) {
            return router->mix(layer, x.flatten(0, 1), gate, experts, link).view(x.sizes());
        };
    }

    const ModelConfig model;
    const MoeConfig moe;
    std::optional<Router> router;
    bool training = true;

private:
    /// [sequences, length, heads x width] becomes [sequences, heads, length, width].
    at::Tensor heads(const at::Tensor& x) const { return x.unflatten(-1, {-1, model.headWidth}).transpose(1, 2); }

    at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values) const {
        return at::scaled_dot_product_attention(queries, keys, values, {}, training ? model.attentionDropout : 0,
                                                /*is_causal=*/true, std::nullopt, model.heads != model.keyValueHeads)
            .transpose(1, 2)
            .flatten(2);
    }

    at::Tensor rotate(const at::Tensor& x) {
        if (!m_cosines.defined() || m_cosines.size(0) != x.size(2)) {
            const at::Tensor angles = rotaryAngles(model, x.size(2));
            m_cosines = at::cat({angles.cos(), angles.cos()}, 1).to(x.options());
            m_sines = at::cat({-angles.sin(), angles.sin()}, 1).to(x.options());
        }
        return at::addcmul(x * m_cosines, x.roll(model.headWidth / 2, -1), m_sines);
    }

    at::Tensor activate(const at::Tensor& x) const {
        if (model.activation == Activation::Relu)
            return x.relu();
        if (model.activation == Activation::Silu)
            return at::silu(x);
        return at::gelu(x, model.activation == Activation::GeluTanh ? "tanh" : "none");
    }

    at::Tensor m_cosines;
    at::Tensor m_sines;
};

class TransformerBlock final : public Block {
public:
    TransformerBlock(Layers& layers, Index layer) : m_layers(layers) {
        const auto addMlp = [&] {
            Module& self = child(*this, "mlp");
            m_mlp = layers.moe.inLayer(layer) ? layers.mixture(self, link()) : layers.mlp(self);
        };
        if (layers.gpt2()) {
            m_attentionNorm = layers.norm(*this, "ln_1");
            m_attention = layers.attention(child(*this, "attn"));
            m_mlpNorm = layers.norm(*this, "ln_2");
            addMlp();
        } else {
            m_attention = layers.attention(child(*this, "self_attn"));
            addMlp();
            m_attentionNorm = layers.norm(*this, "input_layernorm");
            m_mlpNorm = layers.norm(*this, "post_attention_layernorm");
        }
    }

private:
    at::Tensor forward(const at::Tensor& input) override {
        const double rate = m_layers.model.residualDropout;
        const at::Tensor x = input + m_layers.dropout(m_attention(m_attentionNorm(input)), rate);
        return x + m_layers.dropout(m_mlp(m_mlpNorm(x)), rate);
    }

    const Layers& m_layers;
    TensorFunction m_attentionNorm;
    TensorFunction m_attention;
    TensorFunction m_mlpNorm;
    TensorFunction m_mlp;
};

} // namespace

struct LanguageModel::Network final : Module {
    Network(const RunConfig& config, const Cluster& cluster) : layers(config, cluster), seed(config.seed) {
        const ModelConfig& model = layers.model;
        const bool gpt2 = layers.gpt2();
        Module& body = child(*this, gpt2 ? "transformer" : "model");
        tokens = parameter(child(body, gpt2 ? "wte" : "embed_tokens"), "weight", {model.vocabulary, model.width});
        if (gpt2)
            positions = parameter(child(body, "wpe"), "weight", {model.positions, model.width});
        Module& list = child(body, gpt2 ? "h" : "layers");
        for (Index layer = 0; layer < model.layers; ++layer)
            blocks.push_back(
                list.register_module(std::to_string(layer), std::make_shared<TransformerBlock>(layers, layer)));
        lastNorm = layers.norm(body, gpt2 ? "ln_f" : "norm");
        Module& output = child(*this, "lm_head");
        head = model.tiedEmbeddings ? output.register_parameter("weight", tokens)
                                    : parameter(output, "weight", {model.vocabulary, model.width});
    }

    Layers layers;
    Index seed;
    at::Tensor tokens;
    at::Tensor positions;
    std::vector<std::shared_ptr<TransformerBlock>> blocks;
    TensorFunction lastNorm;
    at::Tensor head;
};

LanguageModel::LanguageModel(const RunConfig& config, const Cluster& cluster)
    : m_network(std::make_shared<Network>(config, cluster)) {}

LanguageModel::~LanguageModel() = default;

Module& LanguageModel::module() {
    return *m_network;
}

Initializer LanguageModel::initializer() const {
    return [network = m_network](const std::string& name, at::IntArrayRef shape) {
        if (shape.size() == 1)
            return at::full(shape, name.ends_with(".bias") ? 0.0 : 1.0);
        const ModelConfig& model = network->layers.model;
        // GPT-2 shrinks the layers that add to the residual stream.
        const double residuals = name.ends_with("c_proj.weight") ? 2.0 * static_cast<double>(model.layers) : 1;
        std::uint64_t seed = mixed({network->seed});
        for (const char letter : name)
            seed = mixed({static_cast<Index>(seed), letter});
        at::Tensor values = at::empty(shape).normal_(0, model.initializerRange / std::sqrt(residuals),
                                                     at::detail::createCPUGenerator(seed));
        if (model.paddingToken && name.ends_with("embed_tokens.weight"))
            values[*model.paddingToken].zero_();
        return values;
    };
}

void LanguageModel::setTraining(bool training) {
    m_network->layers.training = training;
    if (router() != nullptr)
        router()->training = training;
}

Router* LanguageModel::router() {
    return m_network->layers.router ? &*m_network->layers.router : nullptr;
}

at::Tensor LanguageModel::logits(const at::Tensor& tokens) {
    Network& network = *m_network;
    at::Tensor x = at::embedding(network.tokens, tokens, network.layers.model.paddingToken.value_or(-1));
    if (network.positions.defined())
        x = x + network.positions.narrow(0, 0, tokens.size(1));
    x = network.layers.dropout(x, network.layers.model.embeddingDropout);
    for (const auto& block : network.blocks)
        x = (*block)(x);
    return at::linear(network.lastNorm(x), network.head);
}

at::Tensor LanguageModel::loss(const at::Tensor& windows) {
    const Index length = windows.size(1) - 1;
    return at::nll_loss(logits(windows.narrow(1, 0, length)).flatten(0, 1).log_softmax(1, at::kFloat),
                        windows.narrow(1, 1, length).flatten());
}

} // namespace shardscope::training
