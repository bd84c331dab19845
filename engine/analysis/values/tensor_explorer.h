#pragma once

// The window explores one quantity of one tensor through tiles, picks and searches.

#include "engine/analysis/values/quantity.h"
#include "engine/messages/tensor.h"
#include "engine/support/task.h"

namespace shardscope {

/// A resolved QuantityRef, which threads can share. The layouts must outlive it.
class TensorExplorer {
public:
    /// `baseline` is the checkpoint that `values` subtracts, or null.
    TensorExplorer(const Layout& layout, const Layout* baseline, const QuantityRef& values);

    const Layout& layout() const { return m_files.layout(); }
    const Quantity& quantity() const { return m_quantity; }
    const Shape& shape() const { return m_quantity.tensor->shape; }
    SourceFiles& files() { return m_files; }
    /// In a whole checkpoint, every element should be readable.
    bool whole() const { return m_whole; }

    /// Each thread needs its own Reader.
    class Reader {
    public:
        explicit Reader(TensorExplorer& explorer);
        /// The result is valid until the next call.
        std::span<const float> read(const Box& box);

    private:
        const TensorExplorer& m_explorer;
        QuantityReader m_reader;
        QuantityReader m_baselineReader;
        std::vector<float> m_values;
        std::vector<float> m_baseline;
    };

    /// Cuts a box into those that can be read and those that a missing or damaged shard holds.
    void splitByDamage(const Box& box, const std::function<void(const Box&, bool unreadable)>& visit) const;

private:
    Quantity m_quantity;
    std::optional<Quantity> m_baseline;
    SourceFiles m_files;
    SourceFiles m_baselineFiles;
    bool m_whole;
};

TileReply drawTile(TensorExplorer& explorer, const TileRequest& request, Task& task);
PickReply pickElement(TensorExplorer& explorer, const PickRequest& request);
SearchReply searchElement(TensorExplorer& explorer, const SearchRequest& request, Task& task);

} // namespace shardscope
