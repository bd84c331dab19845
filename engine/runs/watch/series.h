#pragma once

#include "engine/messages/runs.h"

#include <limits>
#include <span>

namespace shardscope {

/// A run's log keeps at most this many lines.
inline constexpr std::size_t maxLogLines = 500;

/// Values by step, with summaries of blocks of them, so that a curve costs its buckets and not its steps.
class Series {
public:
    /// A step that comes again, as after a resume, replaces all from there on.
    void append(Index step, double value);
    void dropAfter(Index step);

    bool empty() const { return m_steps.empty(); }
    std::span<const Index> steps() const { return m_steps; }
    std::span<const double> values() const { return m_values; }

    /// Includes the nearest value beyond each end of the window, so that a line reaches the plot's edges.
    Curve summarize(std::string name, const StepWindow& window) const;

private:
    struct Bucket {
        double low = std::numeric_limits<double>::infinity();
        double high = -std::numeric_limits<double>::infinity();
        double sum = 0;
        Index finite = 0;
        std::optional<Index> firstNonFinite;
        void add(Index step, double value);
        void add(const Bucket& later);
    };
    static constexpr std::size_t blockSize = 64;

    Bucket summaryOf(std::size_t begin, std::size_t end) const;
    std::size_t positionOf(Index step) const;

    std::vector<Index> m_steps;
    std::vector<double> m_values;
    /// Only complete blocks are summarised.
    std::vector<Bucket> m_blocks;
};

/// Of a run's own scalars, these get a curve. Without a list, all do.
using WantedTags = std::optional<std::vector<std::string>>;
/// Adds the series' curve to the report, unless it is a "tag/" that is not wanted.
void addCurve(RunReport& report, const std::string& name, const Series& series, const StepWindow& window,
              const WantedTags& wanted);
/// Returns a few hundred of a rising series' points, with its first and last.
Curve knotsOf(const Series& series);

/// Passes over NaN, and returns 0 without any value. Of two middle values it takes the higher.
double medianOf(std::vector<double> values);

/// Refuses a window that no plot would ask for.
void requireSensible(const StepWindow& window);

} // namespace shardscope
