#pragma once

#include "engine/runs/watch/history.h"

namespace shardscope {

struct Layout;

/// Fills in all but the run's status.
CompressionReport compressionOf(const RunHistory& history, const CompressionRequest& request);
/// Reads the checkpoint's errors, moments and masks in full.
CompressionReport compressionOf(const Layout& layout, const CompressionRequest& request, Task& task);

/// Sums the squared norms of tensors into the rows of an ErrorMap.
class ErrorRows {
public:
    ErrorRows(const std::vector<std::string>& tensors, std::optional<bool> byTensor);
    /// Returns one value for each row, from one norm for each tensor.
    std::vector<float> relative(const std::vector<float>& errors, const std::vector<float>& norms) const;
    /// `values` has a list for each column.
    ErrorMap map(std::vector<Index> columns, const std::vector<std::vector<float>>& values) const;

private:
    bool m_byTensor;
    std::vector<std::string> m_names;
    std::vector<std::size_t> m_rowOf;
};

/// Drops the tensors that have nothing to show, and puts the worst first.
void rankMasked(std::vector<MaskedTensor>& tensors);

/// Ranks the rows by their last column, or by their greatest.
std::vector<LayerError> worstRowsOf(const ErrorMap& map, bool lastColumnOnly);

/// Adds the baseline to a run's report, or the means to start one, and completes its verdict.
void judgeCompression(const RunFolder& run, const StepWindow& window, CompressionReport& report, Task& task);

} // namespace shardscope
