#include "engine/layout/prefetch.h"

#include "engine/layout/expression.h"
#include "engine/layout/read_ahead.h"

namespace shardscope {
namespace {

/// One window is being read, and the others are on their way.
constexpr std::size_t keptWindows = 3;
/// A window stays for this many steps after its last, for the threads that lag.
constexpr Index laggingSteps = 16;
constexpr Index largestRequest = 4 << 20;
/// This spans the headers between the records of a file.
constexpr Index bridgedGap = 8 << 10;
constexpr std::size_t mostNotes = 1 << 18;

Scout::Notes joined(Scout::Notes notes) {
    std::ranges::sort(notes, {}, [](const auto& note) { return std::pair(note.first, note.second.begin); });
    Scout::Notes runs;
    for (const auto& [file, range] : notes) {
        if (!runs.empty() && runs.back().first == file && range.begin <= runs.back().second.end + bridgedGap)
            runs.back().second.end = std::max(runs.back().second.end, range.end);
        else
            runs.emplace_back(file, range);
    }
    return runs;
}

} // namespace

Scout::Scout(const Layout& layout)
    : m_files(layout,
              [this, &layout](FileId file, Range bytes) {
                  // Another thread's small reads start their windows elsewhere.
                  if (bytes.size() <= ReadAhead::largestWindow)
                      bytes.end = std::min(bytes.end + ReadAhead::largestWindow, layout.files[file].stamp.size);
                  m_notes.emplace_back(file, bytes);
                  m_notedBytes += bytes.size();
              }),
      m_reader(m_files) {}

void Scout::read(FileId file, std::int32_t record, Range bytes) {
    m_scratch.resize(std::max<std::size_t>(m_scratch.size(), bytes.size()));
    m_files.read(file, record, bytes.begin, std::span(m_scratch).first(bytes.size()));
}

void Scout::read(const Values& values, const Slice& slice, Range range) {
    const Expression* expression = expressionOf(values);
    if (!expression) {
        m_scratch.resize(std::max<std::size_t>(m_scratch.size(), bytesOf(values.content.dtype, range.size())));
        return m_reader.read(values, slice, range, values.content.dtype, m_scratch.data());
    }
    bool moves = false;
    for (const Block& block : blocksIn(slice, range)) {
        for (const auto& [input, box] : expression->sourcesOf(block.box)) {
            moves = true;
            read(input, *boxSlice(box), {0, elementsOf(box.size)});
        }
    }
    if (moves || !expression->keepsPositions())
        return;
    for (const Values& input : expression->inputs(values))
        if (input.tensor.shape == values.tensor.shape)
            read(input, slice, range);
}

Prefetch::Prefetch(SourceFiles& files, Index steps, Rehearsal rehearse, Index memory)
    : m_files(files), m_steps(isDistant(files.layout()) ? steps : 0), m_rehearse(std::move(rehearse)),
      m_windowBytes(std::max<Index>(memory / static_cast<Index>(keptWindows), 1)) {
    if (m_steps > 0)
        m_files.serveFrom(this);
}

Prefetch::~Prefetch() {
    m_files.serveFrom(nullptr);
}

Prefetch::Window Prefetch::nextWindow(Window done) {
    Scout scout(m_files.layout());
    Window window{m_rehearsed};
    while (window.endStep < m_steps && scout.notedBytes() < m_windowBytes && scout.notes().size() < mostNotes) {
        try {
            m_rehearse(window.endStep++, scout);
        } catch (const Error&) {
            continue; // The step itself meets the damage, and reports it.
        }
    }
    const Scout::Notes runs = joined(scout.notes());
    Index total = 0;
    for (const auto& [file, run] : runs)
        total += run.size();
    done.blocks.clear();
    const bool isReused = done.buffer.use_count() == 1 && done.capacity >= total;
    window.capacity = isReused ? done.capacity : total + total / 8;
    window.buffer = isReused ? std::move(done.buffer) : std::shared_ptr<std::byte[]>(new std::byte[window.capacity]);
    for (std::byte* next = window.buffer.get(); const auto& [file, run] : runs) {
        const Index step = ceilDiv(run.size(), std::max<Index>(ceilDiv(run.size(), largestRequest), 1));
        for (Index at = run.begin; at < run.end; at += step) {
            const Index bytes = std::min(step, run.end - at);
            const std::shared_ptr<std::byte[]> data(window.buffer, std::exchange(next, next + bytes));
            auto fetch = [this, file = file, at, bytes, data] {
                m_files.open(file)->read(at, std::span(data.get(), bytes));
            };
            window.blocks.emplace(std::pair(file, at), Block{bytes, data, m_fetchers.post(std::move(fetch))});
        }
    }
    return window;
}

void Prefetch::reach(Index step) {
    while (m_rehearsed < m_steps && step >= m_due) {
        // A thread whose own step is on its way need not wait for the one that scouts.
        std::unique_lock scouting(m_scouting, std::defer_lock);
        if (step >= m_rehearsed)
            scouting.lock();
        else if (!scouting.try_lock())
            return;
        if (m_rehearsed == m_steps || step < m_due)
            return;
        Window done;
        if (const std::scoped_lock lock(m_mutex); m_windows.size() == keptWindows) {
            done = std::move(m_windows.front());
            m_windows.pop_front();
        }
        Window window = nextWindow(std::move(done));
        const std::scoped_lock lock(m_mutex);
        m_rehearsed = m_windows.emplace_back(std::move(window)).endStep;
        if (m_windows.size() == keptWindows)
            m_due = std::min(m_windows[0].endStep + laggingSteps, m_windows[1].endStep);
    }
}

std::optional<std::pair<Index, Prefetch::Block>> Prefetch::blockAt(FileId file, Index offset) const {
    const std::shared_lock lock(m_mutex);
    for (const Window& window : m_windows)
        if (auto found = window.blocks.upper_bound({file, offset}); found != window.blocks.begin())
            if (const auto& [place, block] = *--found; place.first == file && offset < place.second + block.bytes)
                return std::pair(place.second, block);
    return std::nullopt;
}

bool Prefetch::serve(FileId file, Index offset, std::span<std::byte> into) const {
    while (!into.empty()) {
        const auto found = blockAt(file, offset);
        if (!found)
            return false;
        const auto& [begin, block] = *found;
        block.arrived.get();
        const Index count = std::min(std::ssize(into), begin + block.bytes - offset);
        std::copy_n(block.data.get() + (offset - begin), count, into.data());
        into = into.subspan(count);
        offset += count;
    }
    return true;
}

} // namespace shardscope
