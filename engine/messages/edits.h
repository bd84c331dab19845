#pragma once

// An edit changes a checkpoint while it is read. docs/editing.md describes each kind, and the file that lists them.

#include "engine/support/arithmetic.h"
#include "engine/support/fields.h"

namespace shardscope {

SHARDSCOPE_ENUM(EditKind, Average, Take, ResetOptimizer, Set, Rename, Drop, ResizeVocabulary, FoldLora, Slice,
                Transpose, Reshape, Concatenate, Split, Stack, Unstack, Order, RepairWeights, RepairMoments,
                RoundMasters, JoinReplicas, RebuildShards);

/// Each kind uses only some of the members.
struct Edit {
    EditKind edit = EditKind::Drop;
    /// These are globs over entire names.
    std::vector<std::string> tensors;
    /// These name the results. Each `*` stands for what the same `*` matched in `tensors`.
    std::vector<std::string> into;
    /// These are the names of inputs, and never their paths.
    std::vector<std::string> from;
    /// An average has one for each input, and the last for the checkpoint itself.
    std::vector<double> weights;
    /// A setting reads like "lr=1e-5".
    std::string setting;
    /// A rename replaces each match of this regular expression.
    std::string pattern;
    std::string replacement;
    std::optional<Index> size;
    std::optional<Index> axis;
    std::optional<Index> begin;
    std::optional<Index> end;
    std::vector<Index> sizes;
    std::vector<Index> axes;
    std::vector<Index> shape;
    /// Moments whose update is larger than this many learning rates count as broken.
    std::optional<double> limit;
    /// These records of the checkpoint's files are damaged, as recordNameOf() names them.
    std::vector<std::string> records;
    SHARDSCOPE_FIELDS(edit, tensors, into, from, weights, setting, pattern, replacement, size, axis, begin, end, sizes,
                      axes, shape, limit, records)
    bool operator==(const Edit&) const = default;
};

/// Another checkpoint that edits take values from.
struct EditInput {
    std::string name;
    std::string path;
    SHARDSCOPE_FIELDS(name, path)
    bool operator==(const EditInput&) const = default;
};

inline constexpr int editsVersion = 1;
inline constexpr std::size_t mostEdits = 10'000;

/// Gives the edit as an edits file has it, with only the keys that are set.
Json entryOf(const Edit& edit);
/// Refuses an entry that lacks a key which its kind needs, or has one that it does not use.
Edit editOf(const Json& entry);

/// These kinds have an option of their own, such as `--reset-optimizer PATTERN`.
std::string optionOf(EditKind kind);
/// Makes the edit that the option stands for. A take still lacks its input.
Edit editOfOption(EditKind kind, const std::string& value);
/// Returns nothing if no option spells the edit.
std::optional<std::string> optionValueOf(const Edit& edit);

Json editsFileOf(Json::Array entries);
/// Gives the entries of an edits file, and refuses one of a later version.
const Json::Array& entriesOf(const Json& file);
std::vector<Edit> parseEdits(const Json& file);

/// Returns the name of the input with this path, which is added if there is none.
std::string inputNameFor(const std::string& path, std::vector<EditInput>& inputs);
/// Names a record by its file and the byte at which it starts.
std::string recordNameOf(std::string_view file, Index offset);
/// Gives the glob that matches only this name.
std::string globOfName(std::string_view name);
/// Gives the weights of an exponential average that starts from the first of `count` checkpoints.
std::vector<double> exponentialWeights(double decay, std::size_t count);

} // namespace shardscope
