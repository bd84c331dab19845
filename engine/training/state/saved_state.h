#pragma once

#include "engine/training/state/model_state.h"
#include "engine/training/state/schedules.h"
#include "engine/training/state/script_state.h"
#include "engine/training/state/side_file.h"

namespace shardscope::training {

/// A checkpoint as one rank reads it. Each rank reads just the elements that it owns, however they were cut.
class SavedState {
public:
    SavedState(const fs::path& checkpoint, const ModelState& state);
    ~SavedState();

    /// Loads the masters, the frozen parameters and the buffers. Unless it is `strict`, the last two may be absent.
    void loadWeights(bool strict = true) const;
    void loadMoments() const;
    /// Reads the elements of one of the parameter's roles that this rank owns.
    void readOwned(const Parameter& parameter, std::string_view role, const at::Tensor& into) const;
    /// Throws if a checksum differs, or a file has changed. Call it after all reading.
    void checkReads() const;
    std::optional<double> scalar(const Parameter& parameter, std::string_view key) const;
    Index optimizerStep() const;
    Counters counters() const;
    void restoreTraffic() const;
    std::vector<std::string> notes() const;
    /// Names the first weight decay that differs from the checkpoint's.
    std::optional<std::string> changedDecay() const;
    ScriptState scriptState() const;
    std::string path() const;

    /// Tells whether the same optimizer wrote side files. The methods below need them.
    bool hasSideFiles() const;
    int ranks() const { return static_cast<int>(m_values["ranks"].integer()); }
    bool samePartition() const;
    /// Returns the ExtraState::values of this rank, or else of rank 0.
    const Json& values() const { return m_values["optimizer_state"]; }
    /// Each side file is in the share of one rank.
    const std::deque<SideFile>& share() const { return m_share; }
    /// Reads this rank's tensor or, from another number of ranks, the mean of theirs. Every rank makes the same calls.
    void readLocal(const std::string& name, const at::Tensor& into) const;

private:
    void openSideFiles();

    struct Source;
    std::unique_ptr<Source> m_source;
    const ModelState& m_state;
    std::deque<SideFile> m_share;
    Json m_values;
};

} // namespace shardscope::training
