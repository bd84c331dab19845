#pragma once

#include "engine/messages/events.h"
#include "engine/support/file.h"

#include <limits>

namespace shardscope {

struct LocatedEvent {
    Event event;
    Index offset = 0;
    Index bytes = 0;
};

/// Follows an event file that may not exist yet, and whose last record may be torn.
class EventTail {
public:
    static constexpr Index blockBytes = 4 << 20;

    explicit EventTail(fs::path file) : m_file(std::move(file)) {}

    /// Counts the bytes that no read() has looked at.
    Index unread() const;
    bool hasMore() const { return unread() > 0; }
    /// Returns the records that end in the next block. It can pass over StepEvents, which are most of the file.
    std::vector<Event> read(bool withSteps = true);
    /// Does the same for long records, and tells where each is.
    std::vector<LocatedEvent> readLocated();
    /// Goes on from the first record in the last `bytes`.
    void skipToLast(Index bytes);
    /// The next record begins here.
    Index position() const { return m_offset - std::ssize(m_partial); }
    void seek(Index position) {
        m_offset = position;
        m_partial.clear();
    }

    Index damagedLines() const { return m_damagedLines; }
    const std::string& firstDamage() const { return m_firstDamage; }

private:
    std::string readLines();

    fs::path m_file;
    Index m_offset = 0;
    /// This holds the start of a line whose end has not been read.
    std::string m_partial;
    Index m_damagedLines = 0;
    std::string m_firstDamage;
};

/// Searches from the end, through at most `bytes`.
std::optional<Event> findLastEvent(const fs::path& file, std::string_view type, Index maxStep, Index bytes);

template <class Body>
std::optional<Body> findLast(const fs::path& file, Index maxStep = std::numeric_limits<Index>::max(),
                             Index bytes = std::numeric_limits<Index>::max()) {
    const std::optional<Event> event = findLastEvent(file, Body::type, maxStep, bytes);
    return event ? std::optional(std::get<Body>(event->body)) : std::nullopt;
}

/// Returns the complete lines in the last `bytes`, or nothing if there is no such file.
std::string tailOfFile(const fs::path& file, Index bytes);

/// Returns the end of a program's output as a terminal would leave it: without colours, and a redrawn line once.
std::string tailOfOutput(const fs::path& file, Index bytes);

} // namespace shardscope
