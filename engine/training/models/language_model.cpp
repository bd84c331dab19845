#include "engine/training/models/language_model.h"

#include "engine/runs/config/config_reader.h"
#include "engine/training/state/block.h"
#include "engine/training/state/seeds.h"

#include <ATen/CPUGeneratorImpl.h>

#include <numbers>

namespace shardscope::training {
namespace {

using torch::nn::Module;

/// Returns the angle of each position for each pair of a head's dimensions.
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

/// Makes the layers of one model, as closures over the parameters that its family lists.
class Layers {
public:
    Layers(const RunConfig& config, const Cluster& cluster) : model(config.model), moe(config.moe) {
        if (moe.experts > 0)
            router.emplace(moe, cluster.world());
    }

    bool gpt2() const { return model.family == ModelFamily::Gpt2; }
    at::Tensor dropout(const at::Tensor& x, double rate) const { return at::dropout(x, rate, training); }

    at::Tensor take(const std::string& name) {
        if (!unused.contains(name))
            fail("the built-in model needs {}, which its family does not list", name);
        return unused.extract(name).mapped();
    }

    TensorFunction norm(const std::string& name) {
        const at::Tensor weight = take(name + ".weight");
        if (gpt2())
            return [this, weight, bias = take(name + ".bias")](const at::Tensor& x) {
                return at::layer_norm(x, {model.width}, weight, bias, model.normEpsilon);
            };
        return
            [this, weight](const at::Tensor& x) { return at::rms_norm(x, {model.width}, weight, model.normEpsilon); };
    }

    /// GPT-2's Conv1D keeps its weight as [in, out].
    TensorFunction linear(const std::string& name) {
        const at::Tensor bias = unused.contains(name + ".bias") ? take(name + ".bias") : at::Tensor();
        return [this, weight = take(name + ".weight"), bias](const at::Tensor& x) {
            return at::linear(x, gpt2() ? weight.t() : weight, bias);
        };
    }

    TensorFunction attention(const std::string& name) {
        if (gpt2())
            return [this, input = linear(name + ".c_attn"), output = linear(name + ".c_proj")](const at::Tensor& x) {
                const std::vector<at::Tensor> parts = input(x).chunk(3, -1);
                return output(attend(heads(parts[0]), heads(parts[1]), heads(parts[2])));
            };
        return [this, query = linear(name + ".q_proj"), key = linear(name + ".k_proj"),
                value = linear(name + ".v_proj"), output = linear(name + ".o_proj")](const at::Tensor& x) {
            const at::Tensor rotatedQueries = rotate(heads(query(x)));
            const at::Tensor rotatedKeys = rotate(heads(key(x)));
            return output(attend(rotatedQueries, rotatedKeys, heads(value(x))));
        };
    }

    TensorFunction mlp(const std::string& name) {
        if (gpt2())
            return [this, up = linear(name + ".c_fc"), down = linear(name + ".c_proj")](const at::Tensor& x) {
                return down(activate(up(x)));
            };
        return [this, gate = linear(name + ".gate_proj"), up = linear(name + ".up_proj"),
                down = linear(name + ".down_proj")](const at::Tensor& x) { return down(activate(gate(x)) * up(x)); };
    }

    TensorFunction mixture(const std::string& name, const BlockLink& link) {
        std::vector<TensorFunction> experts;
        for (int local = 0; local < router->localExperts(); ++local)
            experts.push_back(mlp(fmt::format("{}.experts.deepspeed_experts.{}", name, router->firstExpert() + local)));
        return [this, gate = take(name + ".gate.wg.weight"), experts, &link,
                layer = router->addLayer()](const at::Tensor& x) {
            return router->mix(layer, x.flatten(0, 1), gate, experts, link).view(x.sizes());
        };
    }

    /// No layer has taken these parameters yet.
    std::map<std::string, at::Tensor> unused;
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
    explicit TransformerBlock(Layers& layers) : m_layers(layers) {}

    void connect(const std::string& name, Index layer) {
        m_attentionNorm = m_layers.norm(name + (m_layers.gpt2() ? ".ln_1" : ".input_layernorm"));
        m_attention = m_layers.attention(name + (m_layers.gpt2() ? ".attn" : ".self_attn"));
        m_mlpNorm = m_layers.norm(name + (m_layers.gpt2() ? ".ln_2" : ".post_attention_layernorm"));
        m_mlp = m_layers.moe.inLayer(layer) ? m_layers.mixture(name + ".mlp.deepspeed_moe", link())
                                            : m_layers.mlp(name + ".mlp");
    }

private:
    at::Tensor forward(const at::Tensor& input) override {
        const double rate = m_layers.model.residualDropout;
        const at::Tensor x = input + m_layers.dropout(m_attention(m_attentionNorm(input)), rate);
        return x + m_layers.dropout(m_mlp(m_mlpNorm(x)), rate);
    }

    Layers& m_layers;
    TensorFunction m_attentionNorm;
    TensorFunction m_attention;
    TensorFunction m_mlpNorm;
    TensorFunction m_mlp;
};

} // namespace

struct LanguageModel::Network final : Module {
    Network(const RunConfig& config, const Cluster& cluster) : layers(config, cluster), seed(config.seed) {
        const ModelSpec spec = modelSpecOf(config);
        for (const ParameterSpec& parameter : spec.parameters)
            if (parameter.expert < 0 || layers.router->holds(parameter.expert))
                add(parameter.name, at::zeros({}).expand(parameter.shape).detach());
        for (const Tie& tie : spec.ties)
            if (tie.holds)
                add(tie.name, layers.unused.at(tie.source));

        tokens = layers.take(layers.gpt2() ? "transformer.wte.weight" : "model.embed_tokens.weight");
        positions = layers.gpt2() ? layers.take("transformer.wpe.weight") : at::Tensor();
        for (Index layer = 0; layer < config.model.layers; ++layer)
            blocks.at(layer)->connect(blockName(layer), layer);
        lastNorm = layers.norm(layers.gpt2() ? "transformer.ln_f" : "model.norm");
        head = layers.take("lm_head.weight");
        if (!layers.unused.empty())
            fail("the built-in model does not use {}, which its family lists", layers.unused.begin()->first);
    }

    std::string blockName(Index layer) const {
        return (layers.gpt2() ? "transformer.h." : "model.layers.") + std::to_string(layer);
    }

    /// Registers a parameter, and the modules on the way to it, so that libtorch lists them in the family's order.
    void add(const std::string& name, const at::Tensor& tensor) {
        Module* owner = this;
        std::size_t begin = 0;
        for (std::size_t dot = 0; (dot = name.find('.', begin)) != name.npos; begin = dot + 1) {
            std::shared_ptr<Module>& child = submodules[name.substr(0, dot)];
            if (!child) {
                child = name.substr(0, dot) == blockName(std::ssize(blocks))
                            ? blocks.emplace_back(std::make_shared<TransformerBlock>(layers))
                            : std::make_shared<Module>();
                owner->register_module(name.substr(begin, dot - begin), child);
            }
            owner = child.get();
        }
        layers.unused[name] = owner->register_parameter(name.substr(begin), tensor);
    }

    std::map<std::string, std::shared_ptr<Module>> submodules;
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
