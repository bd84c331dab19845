#pragma once

// This finds the parameters of a layout's model among its tensors, under whichever names they were saved.

#include "engine/layout/layout.h"
#include "engine/models/model.h"

namespace shardscope {

/// It points into the layout, which must outlive it and stay unchanged.
struct ModelMatch {
    struct Matrix {
        ExpertPart part;
        /// The tensor is null if the layout lacks the matrix.
        const Tensor* tensor = nullptr;
    };
    struct Entry {
        const ParameterSpec* spec = nullptr;
        /// The layout has it under this name, or should.
        std::string name;
        const Tensor* tensor = nullptr;
        /// Experts that are stacked in memory may be stored one by one instead.
        std::vector<Matrix> matrices;
        /// The config ties these to the parameter, and the layout holds them as tensors of their own.
        std::vector<const Tensor*> tiedCopies;
        /// These are an adapter's tensors for its module, in PEFT's order.
        std::vector<const Tensor*> adapter;
    };
    /// There is one for each of the spec's parameters, in their order.
    std::vector<Entry> entries;
    /// Every name starts with this, such as the attribute under which a wrapper holds the model.
    std::string prefix;
    /// These are what older releases saved, and the model now computes by itself.
    std::vector<const Tensor*> recomputed;
    /// The family knows these, and the model does not load them.
    std::vector<const Tensor*> unused;
    std::vector<const Tensor*> unknown;

    /// Lists the model's own tensors and an adapter's, without buffers, in the order of `named_parameters()`.
    std::vector<const Tensor*> parametersInOrder() const;
};

/// Returns nothing unless a family describes the model, and most of the names are its own.
std::optional<ModelMatch> matchModel(const Layout& layout);

} // namespace shardscope
