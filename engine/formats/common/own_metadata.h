#pragma once

// What a format has no place for travels with our output as JSON text under this key: which tensors are tied, frozen or
// buffers, the precision of training, and the optimizer's groups. Other programs ignore it.

#include "engine/formats/common/layout_builder.h"

namespace shardscope {

inline constexpr std::string_view ownMetadataKey = "shardscope";
/// A folder of shards has the edits that made it in this file.
inline constexpr std::string_view editsRecordFile = "shardscope_edits.json";

struct OwnMetadata {
    struct Group {
        Json hyperparameters;
        std::optional<Index> step;
        std::vector<std::string> members;
        SHARDSCOPE_FIELDS(hyperparameters, step, members)
    };
    static constexpr int currentVersion = 1;
    int version = currentVersion;
    std::optional<Index> step;
    /// Each list is a tensor's name and then its aliases.
    std::vector<std::vector<std::string>> ties;
    std::vector<std::string> frozen;
    std::vector<std::string> buffers;
    std::string precision;
    std::vector<Group> groups;
    GroupEvidence groupEvidence = GroupEvidence::Order;
    std::optional<double> lossScale;
    Json scheduler;
    /// These edits made the output, as an edits file has them.
    Json::Array edits;
    SHARDSCOPE_FIELDS(version, step, ties, frozen, buffers, precision, groups, groupEvidence, lossScale, scheduler,
                      edits)
};

OwnMetadata ownMetadataOf(const Layout& source, bool withOptimizer);
OwnMetadata parseOwnMetadata(std::string_view text);
/// Fills in what the reader has left open. Ties are for the reader, which alone knows where their copies are.
void applyOwnMetadata(LayoutBuilder& builder, const OwnMetadata& metadata);

} // namespace shardscope
