#pragma once

#include "engine/training/collectives/transport.h"

#include <functional>

namespace shardscope::training {

/// Makes collectives in place out of messages between neighbours, for any library that can send and receive.
struct Ring {
    /// A tensor that is not empty, and the rank at its other end.
    using Message = std::pair<at::Tensor, int>;
    using Messages = std::vector<Message>;

    int rank = 0;
    int size = 1;
    /// A sum's segment is added while it is in the cache.
    Index segmentBytes = 0;
    /// Returns once all the messages have left and arrived.
    std::function<void(const Messages& sends, const Messages& receives)> transfer;

    void run(const Collective& collective) const;
    /// Sends one tensor to the next rank, and receives one from the rank before.
    void passOn(const at::Tensor& sent, const at::Tensor& received) const;

private:
    void reduceScatter(const at::Tensor& buffer, const std::vector<Index>& counts) const;
    void allGather(const at::Tensor& buffer, const std::vector<Index>& counts) const;
    void allToAll(const Collective& collective) const;
    void exchange(Messages sends, Messages receives) const;
    int neighbour(int distance) const { return (rank + distance + size) % size; }
};

} // namespace shardscope::training
