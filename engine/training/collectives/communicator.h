#pragma once

#include "engine/training/collectives/transport.h"

#include <functional>
#include <string_view>

namespace shardscope::training {

/// Training is for gradients, momenta and weights.
enum class Purpose : std::uint8_t { Training, Other };

/// One rank's totals, over all of its groups. Bytes are those that a ring algorithm sends.
struct Traffic {
    Index trainingBytes = 0;
    Index otherBytes = 0;
    /// The training thread was blocked this long: by the transfer itself, or by a slower rank.
    double communicationSeconds = 0;
    double waitingSeconds = 0;
    /// The observer gets a collective's name before the thread blocks in it, and an empty name afterwards.
    std::function<void(std::string_view)> observer;
};

/// A collective that runs while this rank computes.
class Pending {
public:
    Pending() = default;
    Pending(std::function<double()> finish, std::string_view name, std::shared_ptr<Traffic> traffic);
    /// Does nothing the second time.
    void wait();

private:
    std::function<double()> m_finish;
    std::string_view m_name;
    std::shared_ptr<Traffic> m_traffic;
};

/// A group of ranks that counts its traffic. Copies are the same group.
class Communicator {
public:
    explicit Communicator(std::shared_ptr<Transport> transport,
                          std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>());

    int rank() const { return m_transport->rank(); }
    int size() const { return m_transport->size(); }
    Traffic& traffic() const { return *m_traffic; }
    Communicator split(int color) const { return Communicator(m_transport->split(color), m_traffic); }

    [[nodiscard]] Pending start(Collective collective, Purpose purpose) const;
    void run(Collective collective, Purpose purpose) const;
    /// Throws if a collective has failed. Call it after reading results from a GPU, and before believing them.
    void settle() const { m_traffic->communicationSeconds += m_transport->settle(); }

    // These serve statistics and set-up, on contiguous tensors of any shape and size.
    void sum(const at::Tensor& values) const;
    std::vector<double> sum(std::vector<double> values) const;
    void broadcastFromFirst(const at::Tensor& values) const;
    void barrier() const { sum(std::vector<double>(1)); }

private:
    Pending launch(Collective collective, Purpose purpose, bool overlap) const;

    std::shared_ptr<Transport> m_transport;
    std::shared_ptr<Traffic> m_traffic;
};

} // namespace shardscope::training
