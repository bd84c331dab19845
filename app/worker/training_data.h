#pragma once

#include "engine/support/arithmetic.h"

#include <algorithm>
#include <vector>

namespace shardscope::training {

/// Sequences of one length, each of whose tokens after the first is predicted from those before it.
struct Batch {
    static constexpr Index ignored = -100;

    Index rows = 0;
    std::vector<Index> tokens;
    /// This repeats the tokens, with `ignored` for those that are not learnt. It is empty if all are.
    std::vector<Index> labels;

    Index length() const { return std::ssize(tokens) / rows; }
    Index learnt() const {
        return labels.empty() ? rows * (length() - 1) : std::ssize(labels) - std::ranges::count(labels, ignored);
    }
};

/// Chooses each step's sequences from the seed and the position alone, so the number of ranks does not matter.
class TrainingData {
public:
    virtual ~TrainingData() = default;

    /// Returns `count` sequences, from the run's sequence number `first` on. Each epoch visits every sequence of the
    /// training data once, in its own order.
    virtual Batch training(Index first, Index count) const = 0;
    /// The sequences are spread evenly over the validation data.
    virtual Index validationSequences() const = 0;
    virtual Batch validation(Index first, Index count) const = 0;
};

} // namespace shardscope::training
