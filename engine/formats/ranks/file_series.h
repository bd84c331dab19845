#pragma once

// A series is one file for each rank, under names that differ only in the rank's number.

#include "engine/formats/common/layout_builder.h"

namespace shardscope::ranks {

inline constexpr std::string_view verlModelPattern = "model_world_size_<world>_rank_<rank>.pt";
inline constexpr std::string_view verlOptimizerPattern = "optim_world_size_<world>_rank_<rank>.pt";
inline constexpr std::string_view verlExtraPattern = "extra_state_world_size_<world>_rank_<rank>.pt";
inline constexpr std::string_view verlConfigFile = "fsdp_config.json";
inline constexpr std::string_view llamaPattern = "consolidated.<rank>.pth";
inline constexpr std::string_view llamaParamsFile = "params.json";
inline constexpr std::string_view llamaChecklistFile = "checklist.chk";

struct FileSeries {
    /// This is the name with <rank> and <world> in place of the numbers. A series without it does not exist.
    std::string pattern;
    /// The numbers are padded with zeros to these widths.
    std::size_t rankDigits = 1;
    std::size_t worldDigits = 1;
    /// Only some names have the number of ranks in them.
    std::optional<int> worldSize;
    /// These ranks' files are there.
    std::set<int> ranks;

    bool exists() const { return !pattern.empty(); }
    std::string nameOf(int rank, int world) const;
    /// Gives the number of ranks as far as the names tell it.
    int size() const { return worldSize.value_or(ranks.empty() ? 0 : *ranks.rbegin() + 1); }
};

/// The series of one save. Only the model's always exists.
struct SavedSeries {
    FileSeries model;
    FileSeries optimizer;
    /// verl keeps the scheduler and the random states in these files.
    FileSeries extra;
};

/// Finds the save that the listing means. It refuses if there are several, and nothing says which.
SavedSeries chooseSeries(LayoutBuilder& builder);

/// Adds the files of that many ranks to the layout, and reports those that are missing or beyond the last.
std::vector<FileId> expectSeries(LayoutBuilder& builder, const FileSeries& series, int ranks);

/// Parses the files on all cores, and hands each intact one to `use` in rank order. An Error from there marks the file
/// as damaged.
void forEachRank(LayoutBuilder& builder, const std::vector<FileId>& files,
                 const std::function<void(int rank, const py::Value& root)>& use);

/// Parses the series' first readable files, without adding them to the layout.
py::List firstRootsOf(const Listing& listing, const FileSeries& series, std::size_t count);

} // namespace shardscope::ranks
