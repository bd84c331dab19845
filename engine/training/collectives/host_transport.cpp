#include "engine/training/collectives/host_transport.h"

#include <c10/core/thread_pool.h>

#include <future>

namespace shardscope::training {
namespace {

using Clock = std::chrono::steady_clock;

c10::ThreadPool& progressThread() {
    static auto* thread = new c10::ThreadPool(1); // never joined: it may be blocked when the rank fails
    return *thread;
}

class HostTransfer final : public Transfer {
public:
    /// `met` gives the time at which the last rank arrived.
    explicit HostTransfer(std::future<Clock::time_point> met) : m_met(std::move(met)) {}

    double wait() override {
        const Clock::time_point called = Clock::now();
        return std::max(0.0, std::chrono::duration<double>(m_met.get() - called).count());
    }

private:
    std::future<Clock::time_point> m_met;
};

Index signatureOf(const Collective& collective) {
    const Index size = collective.kind == CollectiveKind::AllToAll ? 0 : collective.buffer.numel();
    return (Index{collective.label} << 42) + size * 4 + static_cast<Index>(collective.kind);
}

} // namespace

std::unique_ptr<Transfer> HostTransport::start(Collective collective, bool overlap) {
    auto work = [self = shared_from_this(), collective = std::move(collective)]() mutable {
        // The tensors are let go before the waiter wakes, so that their memory is free when it goes on.
        const Collective held = std::move(collective);
        if (!self->meet(signatureOf(held)))
            fail("{}", unevenCalls);
        const Clock::time_point met = Clock::now();
        if (held.kind == CollectiveKind::AllToAll || held.buffer.numel() > 0)
            self->exchange(held);
        return met;
    };
    if (!overlap)
        return std::make_unique<HostTransfer>(std::async(std::launch::deferred, [work = std::move(work)]() mutable {
            drain();
            return work();
        }));
    const auto task = std::make_shared<std::packaged_task<Clock::time_point()>>(std::move(work));
    auto transfer = std::make_unique<HostTransfer>(task->get_future());
    progressThread().run([task] { (*task)(); });
    return transfer;
}

void HostTransport::drain() {
    progressThread().waitWorkComplete();
}

} // namespace shardscope::training
