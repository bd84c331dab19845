#include "engine/service/shown_layouts.h"

#include <list>
#include <mutex>

namespace shardscope {

std::shared_ptr<const Layout> shownLayoutOf(const std::shared_ptr<const Layout>& stored, KeptScales kept) {
    struct Entry {
        std::weak_ptr<const Layout> stored;
        KeptScales kept;
        /// This is null if no weight is quantized.
        std::shared_ptr<const Layout> shown;
    };
    constexpr std::size_t capacity = 6;
    static std::mutex mutex;
    static std::list<Entry> recent;
    const std::scoped_lock lock(mutex);
    std::erase_if(recent, [](const Entry& entry) { return entry.stored.expired(); });
    const auto found = std::ranges::find_if(
        recent, [&](const Entry& entry) { return entry.kept == kept && entry.stored.lock() == stored; });
    if (found != recent.end()) {
        recent.splice(recent.begin(), recent, found);
    } else {
        std::optional<Layout> values = dequantized(*stored, kept);
        recent.push_front({stored, kept, values ? std::make_shared<const Layout>(std::move(*values)) : nullptr});
        recent.resize(std::min(recent.size(), capacity));
    }
    return recent.front().shown ? recent.front().shown : stored;
}

} // namespace shardscope
