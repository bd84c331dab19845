#pragma once

// In these formats every rank saves its own state dict with torch.save. The values are DTensors or ShardedTensors, as
// in verl, or plain tensor-parallel slices, as in Llama's consolidated.NN.pth.

#include "engine/formats/common/format.h"

namespace shardscope::ranks {

inline constexpr std::string_view verlFormat = "verl";
inline constexpr std::string_view llamaFormat = "llama";
/// This is any other series of files.
inline constexpr std::string_view seriesFormat = "ranks";

bool recognisesVerl(const Listing& listing);
bool recognisesLlama(const Listing& listing);
bool recognisesSeries(const Listing& listing);

void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

/// Makes the writer save the source as the job of the example does, with the source's own progress and random states.
void saveLike(const Layout& example, Layout& source);

/// Gives a model in Meta's form the names, the order of rows and the config that transformers has. Any other layout is
/// returned as it is.
std::shared_ptr<const Layout> asPretrained(std::shared_ptr<const Layout> source);

/// Other steps' files may share the folder, and are no companions of this step.
void forgetOtherSteps(Layout& layout);

/// Lists the files of `old` that belong to the series in `fresh`, at any number of ranks.
std::set<std::string> formerRankFiles(const Listing& old, const Listing& fresh);

} // namespace shardscope::ranks
