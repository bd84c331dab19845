#pragma once

// Meta's params.json describes a Llama model. Together with the shapes it proves how the model was cut.

#include "engine/containers/python_value.h"
#include "engine/layout/layout.h"

namespace shardscope::ranks {

inline constexpr std::string_view llamaEmbedding = "tok_embeddings.weight";
inline constexpr std::string_view llamaHead = "output.weight";
inline constexpr std::string_view llamaQueries = "layers.0.attention.wq.weight";

struct LlamaParams {
    /// Refuses a file without the sizes that every release has.
    explicit LlamaParams(const Json& file);

    Json json;
    Index width = 0;
    Index layers = 0;
    Index heads = 0;
    Index keyHeads = 0;
    Index headWidth = 0;

    /// Llama 3 cuts its embedding by rows, and the earlier releases by columns. Nothing in the files names the
    /// release, but Llama 3 has a larger vocabulary and another rotary base.
    int usualEmbeddingAxis(Index vocabulary) const;

    /// Gives what the split rules need to know: the numbers of heads, and the rules for Meta's names.
    py::Value ruleSettings(int embeddingAxis) const;

    /// Says which of the joined tensors are missing, or do not have the shapes that these sizes give.
    std::vector<std::string> faultsOf(const std::function<const Tensor*(const std::string&)>& find) const;
};

} // namespace shardscope::ranks
