#pragma once

// Several of Megatron's args decide which layers each pipeline stage holds.

#include "engine/formats/megatron/ranks.h"

namespace shardscope::megatron {

inline constexpr std::array pipelineKeys{
    "virtual_pipeline_model_parallel_size",    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",        "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"};

/// Gives the chunks in the model's order, so stage p has chunks p, p + stages and so on.
std::vector<ModelChunk> chunksOfSizes(const std::vector<Index>& layerCounts);
std::vector<ModelChunk> chunksOf(const py::Value& args, Index layers, int stages);

/// Gives all args that say how a pipeline is divided, for `--partition`. Without one, the first and last stage get
/// fewer layers if the stages cannot be even.
Json pipelineArgsFor(Index layers, int stages, const std::string& partition);

} // namespace shardscope::megatron
