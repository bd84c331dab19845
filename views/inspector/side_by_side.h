#pragma once

#include "engine/messages/tensor.h"
#include "views/common/backend.h"
#include "views/common/widgets.h"

namespace shardscope {

class Heatmap;

/// One tensor of two checkpoints on one colour scale, and their difference. The three zoom and move together.
class SideBySide : public Card {
public:
    explicit SideBySide(Backend& backend);
    /// `values` has the other checkpoint as its baseline. The position says which slice of a larger tensor to show.
    void showTensor(const QuantityRef& values, const std::vector<Index>& shape, const std::vector<Index>& position);
    void clear(const QString& message);

private:
    struct Side {
        Heatmap* map = nullptr;
        QuantityRef values;
        Pending pending;
    };
    void load(Side& side);
    void rescale();

    Backend& m_backend;
    std::array<Side, 3> m_sides;
    std::vector<Index> m_position;
    bool m_syncing = false;
};

} // namespace shardscope
