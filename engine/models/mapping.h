#pragma once

// A mapping says how a trainer with a model code of its own, such as Megatron, holds a family's model. It is written
// once, in the family's file, and runs both ways. `trainer` is the family with that trainer's names.

#include "engine/layout/layout.h"
#include "engine/models/model.h"

namespace shardscope {

/// A trainer's args are given as one object, and may lack those that the checkpoint does not record.
/// This gives the args that build the config's model, and refuses a config that has no counterpart.
Json argsFor(const Model& model, const Family& trainer);
/// Gives the config.json of the first family that computes the same function, and refuses if there is none.
Json configFor(const Json& args, const Family& trainer);
/// Refuses args with which the trainer computes another function than transformers does with the config.
void requireSameFunction(const Json& args, const Model& model, const Family& trainer);
/// Compares settings as Python would use them: 1 is 1.0, and None is false.
bool isSameSetting(const Json& a, const Json& b);

/// These give the layout of `layout.model` under the other side's names, with masters and moments. They refuse a tensor
/// that the mapping does not cover. `plainNameOf` gives a tensor's name as the mapping spells it.
Layout mappedToTransformers(Layout layout, const Family& trainer,
                            const std::function<std::string(const std::string&)>& plainNameOf);
Layout mappedToTrainer(Layout layout, const Family& trainer);

} // namespace shardscope
