#pragma once

// Megatron spreads some settings of a model over several args. The families' mappings see each as one.

#include "engine/layout/layout.h"

namespace shardscope::megatron {

/// Takes a Namespace or a dict. An enum becomes its number or its name, whichever Python has pickled.
Json plainArgsOf(const py::Value& args);
py::Value withArgs(py::Value args, const Json& changes);

/// These convert between the args that a run saves, and those that the mappings name.
Json modelArgsOf(Json saved);
Json savedArgsOf(const Json& modelArgs, const Layout& layout);

/// Megatron-Bridge saves its model's settings in run_config.yaml, and no args.
py::Value argsOfRunConfig(const Json& config);

/// Spells args as Megatron's command line takes them, and leaves out those that are not set.
std::string flagsOf(const Json& args);

/// Gives the size of the vocabulary without its padding, if the args or a tokenizer beside the files record it.
std::optional<Index> vocabularyOf(const Layout& layout, Index rows);
/// Megatron pads a vocabulary to a multiple of this.
Index vocabularyStepOf(const py::Value& args, int tp);
/// Recent releases copy the tokenizer into this folder of each save.
Location tokenizerFolderOf(const Layout& layout);

} // namespace shardscope::megatron
