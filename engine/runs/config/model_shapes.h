#pragma once

#include "engine/messages/run_config.h"

namespace shardscope {

struct ParameterShape {
    std::string name;
    std::vector<Index> shape;
    /// The block that holds it; -1 for embeddings, the last norm and the head.
    Index layer = -1;
    /// Its global expert number, or -1.
    int expert = -1;
    Index elements() const;
};

/// The parameters of the built-in model, with all experts, under Hugging Face's names and in its order. A tied head is
/// not listed.
std::vector<ParameterShape> parametersOf(const ModelConfig& model, const MoeConfig& moe);

} // namespace shardscope
