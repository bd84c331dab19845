#pragma once

// One signal of one tensor as the window looks at it: tiles, picks and searches.

#include "engine/analysis/signal.h"
#include "engine/service/messages/tensor.h"
#include "engine/support/task.h"

namespace shardscope {

/// A SignalRef, resolved. The layouts must outlive it. Threads share one.
class Probe {
public:
    /// `baseline` is that of `values`, or null.
    Probe(const Layout& layout, const Layout* baseline, const SignalRef& values);

    const Layout& layout() const { return m_files.layout(); }
    const Signal& signal() const { return m_signal; }
    const Shape& shape() const { return m_signal.tensor->shape; }
    SourceFiles& files() { return m_files; }
    /// Whether every element should be readable.
    bool whole() const { return m_whole; }

    /// One per thread.
    class Reader {
    public:
        explicit Reader(Probe& probe);
        /// Valid until the next call.
        std::span<const float> read(const Box& box);

    private:
        const Probe& m_probe;
        SignalReader m_reader;
        SignalReader m_baselineReader;
        std::vector<float> m_values;
        std::vector<float> m_baseline;
    };

    /// Cuts a box into those that can be read and those that a missing or damaged shard holds.
    void splitByLoss(const Box& box, const std::function<void(const Box&, bool lost)>& visit) const;

private:
    Signal m_signal;
    std::optional<Signal> m_baseline;
    SourceFiles m_files;
    SourceFiles m_baselineFiles;
    bool m_whole;
};

TileReply drawTile(Probe& probe, const TileRequest& request, Task& task);
PickReply pickElement(Probe& probe, const PickRequest& request);
SearchReply searchElement(Probe& probe, const SearchRequest& request, Task& task);

} // namespace shardscope
