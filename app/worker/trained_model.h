#pragma once

#include "app/worker/training_data.h"
#include "engine/training/engine.h"

namespace shardscope::training {

/// A causal language model, as a run trains it. Every rank makes the same calls.
class TrainedModel {
public:
    virtual ~TrainedModel() = default;

    /// The engine has the model's first weights, unless the run `resumes`.
    virtual std::unique_ptr<Engine> makeEngine(const RunConfig& config, const Cluster& cluster, bool resumes) = 0;
    virtual void setTraining(bool training) = 0;
    /// Returns the mean cross-entropy of the tokens that are learnt, or 0 if there are none.
    virtual at::Tensor loss(const Batch& batch) = 0;
    /// Continues the start of a batch's one sequence, and describes that for a reader. It needs a tokenizer.
    virtual std::optional<std::string> sample(const Batch&) { return std::nullopt; }
    virtual std::optional<ExpertEvent> takeExpertLoad(bool /*diagnose*/) { return std::nullopt; }
};

/// Copies [rows, length] ids to the device.
at::Tensor idsOn(at::Device device, std::vector<Index> ids, Index rows);

} // namespace shardscope::training
