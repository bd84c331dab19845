#pragma once

// This collects the optimizer's state dicts of all ranks, before it is known which parameters the state belongs to.

#include "engine/formats/ranks/holdings.h"

#include <map>

namespace shardscope::ranks {

/// A plain tensor in one rank's state.
struct LocalState {
    int rank = 0;
    Address address;
    Shape shape;
};

/// One key of a parameter's state that holds values, such as `exp_avg`.
struct SavedMoment {
    std::string role;
    DType dtype = DType::F32;
    /// The values are sharded, or else each rank has a plain tensor.
    std::optional<Holdings> sharded;
    std::vector<LocalState> locals;
};

struct SavedParameter {
    py::Value key;
    std::size_t group = 0;
    /// The name is empty unless the optimizer recorded it.
    std::string name;
    /// This dict has `step` and the like. It is None if no rank has state for the parameter.
    py::Value scalars;
    std::vector<SavedMoment> moments;
};

class SavedOptimizer {
public:
    /// This is the first rank's list `param_groups`.
    py::Value groups;
    /// They are in the order of the groups.
    std::vector<SavedParameter> parameters;
    /// This says why the state cannot be used, if it cannot.
    std::string whyUnusable;

    /// Refuses a state dict that is not of the same step as the earlier ranks'.
    void add(LayoutBuilder& builder, FileId file, const py::Value& stateDict);

private:
    void listParameters();
    void addState(LayoutBuilder& builder, FileId file, SavedParameter& parameter, const py::Value& state);

    std::map<std::string, std::size_t> m_indices;
};

struct Details;

/// Gives the state to the builder's tensors, and sets the details' form of it. What cannot be placed becomes a finding.
/// `parameters` are those of the model, in its order.
void placeOptimizer(LayoutBuilder& builder, Details& details, const SavedOptimizer& saved,
                    const std::vector<std::string>& parameters);

} // namespace shardscope::ranks
