#pragma once

// A run reads text and examples through the model's own tokenizer.

#include "app/worker/training_data.h"
#include "engine/runs/config/example_file.h"
#include "engine/runs/folder/rank_reporter.h"
#include "engine/training/collectives/communicator.h"

namespace shardscope::training {

class Tokenizer {
public:
    virtual ~Tokenizer() = default;
    /// Only the `first` piece of a text gets the tokens that start a sequence.
    virtual std::vector<Index> encode(const std::string& text, bool first) const = 0;
    /// Returns a batch of one row, with labels.
    virtual Batch encode(const Example& example) const = 0;
};

/// Every rank calls this. A text's tokens are kept in `folder`. Every example is tried once, so that a bad one ends the
/// run before its first step.
std::unique_ptr<TrainingData> openTextData(const RunConfig& config, const Tokenizer& tokenizer, const fs::path& folder,
                                           const Communicator& world, RankReporter& reporter);

} // namespace shardscope::training
