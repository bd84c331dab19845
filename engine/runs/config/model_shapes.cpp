#include "engine/runs/config/model_shapes.h"

#include <numeric>

namespace shardscope {
namespace {

class ShapeList {
public:
    ShapeList(const ModelConfig& model, const MoeConfig& moe) : m_model(model), m_moe(moe) {}

    std::vector<ParameterShape> build() {
        const bool gpt2 = m_model.family == ModelFamily::Gpt2;
        add(gpt2 ? "transformer.wte.weight" : "model.embed_tokens.weight", {m_model.vocabulary, m_model.width});
        if (gpt2)
            add("transformer.wpe.weight", {m_model.positions, m_model.width});
        for (m_layer = 0; m_layer < m_model.layers; ++m_layer)
            gpt2 ? gpt2Block(fmt::format("transformer.h.{}.", m_layer))
                 : llamaBlock(fmt::format("model.layers.{}.", m_layer));
        m_layer = -1;
        norm(gpt2 ? "transformer.ln_f" : "model.norm");
        if (!m_model.tiedEmbeddings)
            add("lm_head.weight", {m_model.vocabulary, m_model.width});
        return std::move(m_shapes);
    }

private:
    void add(std::string name, std::vector<Index> shape) {
        m_shapes.push_back({std::move(name), std::move(shape), m_layer, m_expert});
    }

    void norm(const std::string& name) {
        add(name + ".weight", {m_model.width});
        if (m_model.family == ModelFamily::Gpt2)
            add(name + ".bias", {m_model.width});
    }

    void conv1d(const std::string& name, Index in, Index out) {
        add(name + ".weight", {in, out});
        add(name + ".bias", {out});
    }

    void linear(const std::string& name, Index in, Index out, bool bias) {
        add(name + ".weight", {out, in});
        if (bias)
            add(name + ".bias", {out});
    }

    void denseMlp(const std::string& prefix) {
        if (m_model.family == ModelFamily::Gpt2) {
            conv1d(prefix + "c_fc", m_model.width, m_model.mlpWidth);
            conv1d(prefix + "c_proj", m_model.mlpWidth, m_model.width);
        } else {
            linear(prefix + "gate_proj", m_model.width, m_model.mlpWidth, m_model.mlpBias);
            linear(prefix + "up_proj", m_model.width, m_model.mlpWidth, m_model.mlpBias);
            linear(prefix + "down_proj", m_model.mlpWidth, m_model.width, m_model.mlpBias);
        }
    }

    void mlp(const std::string& prefix) {
        if (!m_moe.inLayer(m_layer))
            return denseMlp(prefix);
        add(prefix + "deepspeed_moe.gate.wg.weight", {m_moe.experts, m_model.width});
        for (m_expert = 0; m_expert < m_moe.experts; ++m_expert)
            denseMlp(fmt::format("{}deepspeed_moe.experts.deepspeed_experts.{}.", prefix, m_expert));
        m_expert = -1;
    }

    void gpt2Block(const std::string& prefix) {
        norm(prefix + "ln_1");
        conv1d(prefix + "attn.c_attn", m_model.width, 3 * m_model.width);
        conv1d(prefix + "attn.c_proj", m_model.width, m_model.width);
        norm(prefix + "ln_2");
        mlp(prefix + "mlp.");
    }

    void llamaBlock(const std::string& prefix) {
        const Index queries = m_model.heads * m_model.headWidth;
        const Index keys = m_model.keyValueHeads * m_model.headWidth;
        linear(prefix + "self_attn.q_proj", m_model.width, queries, m_model.attentionBias);
        linear(prefix + "self_attn.k_proj", m_model.width, keys, m_model.attentionBias);
        linear(prefix + "self_attn.v_proj", m_model.width, keys, m_model.attentionBias);
        linear(prefix + "self_attn.o_proj", queries, m_model.width, m_model.attentionBias);
        mlp(prefix + "mlp.");
        norm(prefix + "input_layernorm");
        norm(prefix + "post_attention_layernorm");
    }

    const ModelConfig& m_model;
    const MoeConfig& m_moe;
    std::vector<ParameterShape> m_shapes;
    Index m_layer = -1;
    int m_expert = -1;
};

} // namespace

Index ParameterShape::elements() const {
    return std::accumulate(shape.begin(), shape.end(), Index{1}, checkedMultiply);
}

std::vector<ParameterShape> parametersOf(const ModelConfig& model, const MoeConfig& moe) {
    return ShapeList(model, moe).build();
}

} // namespace shardscope
