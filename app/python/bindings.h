#pragma once

#include "engine/training/engine.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace shardscope::training {

/// Reads the `Parts` of python/shardscope/torch/_parts.py.
ModelParts partsFrom(const pybind11::handle& parts);

/// Is one rank of a run of `train`. `load` makes the `Pretrained` of python/shardscope/torch/_fine_tune.py.
void fineTune(const std::string& folder, const pybind11::function& load);

} // namespace shardscope::training
