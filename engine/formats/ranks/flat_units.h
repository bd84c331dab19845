#pragma once

// FSDP1 trains one flat parameter for each module that it wraps, and cuts it into equal shares with padding at the end.

#include "engine/formats/ranks/details.h"

namespace shardscope::ranks {

/// Removes what FSDP1 and activation checkpointing add to a module's name, as the keys of a state dict do.
std::string asInStateDict(std::string_view name);

/// A state dict lists all modules in its `_metadata`, and the wrappers show there. Gives the names of the wrapped
/// modules with a final dot, in the order of their flat parameters. The root's is empty.
std::vector<std::string> wrappedModulesOf(const py::Value& stateDict);

/// Gives each parameter to the innermost of the modules around it. Modules that get none have no flat parameter.
std::vector<FlatUnit> unitsOf(const std::vector<std::string>& modules, const std::vector<std::string>& parameters);

/// verl saves LoRA's matrices alone in a plain dict, without `_metadata`. It wraps each of them by itself.
std::vector<FlatUnit> unitsOfAdapter(const std::vector<std::string>& parameters);

/// Where the tensors of a unit lie in its flat parameter.
class FlatParameter {
public:
    /// Each tensor starts at a multiple of `alignment`.
    FlatParameter(const std::vector<Index>& sizes, Index alignment, Index ranks);

    /// Every rank holds this many elements.
    Index share() const { return m_share; }
    /// Gives the elements of a tensor that are in a rank's share.
    Range heldBy(Index rank, std::size_t tensor) const;
    /// Gives where in the share they start.
    Index offsetIn(Index rank, std::size_t tensor) const;

private:
    std::vector<Range> m_places;
    Index m_share = 0;
};

} // namespace shardscope::ranks
