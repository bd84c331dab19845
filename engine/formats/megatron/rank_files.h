#pragma once

// The `torch` format has a folder for each model-parallel rank, in which layers and experts are numbered from 0.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/common_state.h"

namespace shardscope::megatron {

struct RankFile {
    Rank rank;
    std::string folder;
    FileId file = 0;
    /// The root is None unless the file is intact.
    py::Value root;
    /// These are the state dicts of the rank's chunks, under the names of Megatron core and with the global numbers.
    /// A file that cannot be read has those of another rank of its stage.
    std::vector<NamedValues> chunks;
};

/// Loads every file that the run should have saved, stage by stage. It also reads the common state and the degrees.
std::vector<RankFile> loadRankFiles(LayoutBuilder& builder, Details& details);

} // namespace shardscope::megatron
