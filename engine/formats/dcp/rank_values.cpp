#include "engine/formats/dcp/rank_values.h"

#include "engine/formats/common/state_dict.h"
#include "engine/support/text.h"

#include <algorithm>
#include <span>

namespace shardscope::dcp {
namespace {

/// Tells by their checksums whether all ranks stored the same bytes for an entry in one chunk.
bool copiesAgree(const LayoutBuilder& builder, const Entry& entry) {
    const auto recordsOf = [&](const Chunk& chunk) {
        return std::span(builder.layout.files[chunk.file].records).subspan(chunk.firstRecord, chunk.records);
    };
    return std::ranges::all_of(entry.copies, [&](const Chunk& copy) {
        const Chunk& first = entry.chunks.front();
        return !builder.isIntact(first.file) || !builder.isIntact(copy.file) ||
               std::ranges::equal(recordsOf(first), recordsOf(copy), [](const Record& a, const Record& b) {
                   return a.bytes == b.bytes && a.crc && a.crc == b.crc;
               });
    });
}

} // namespace

void RankValues::keepIfOwn(const Entry& entry) {
    if (copiesAgree(m_builder, entry))
        return;
    py::List& values = m_details.ownValues[entry.key];
    values.assign(m_builder.layout.topology.dp, entry.value());
    // A finding names these values, so only those that could be weights or optimizer state count as a loss.
    const bool isMinor = !entry.dtype || !isFloating(*entry.dtype) || namesRandomState(entry.key);
    for (const Chunk& copy : entry.copies) {
        File& file = m_builder.layout.files[copy.file];
        values[file.rank] = copy.root;
        for (Record& record : std::span(file.records).subspan(copy.firstRecord, isMinor ? copy.records : 0))
            record.slack = record.slack == Record::Slack::Unused ? Record::Slack::Duplicate : record.slack;
    }
}

void RankValues::report() const {
    std::vector<std::string> keys;
    for (const auto& [key, values] : m_details.ownValues)
        keys.push_back(key);
    if (!keys.empty())
        m_builder.report({.severity = Severity::Warning,
                          .code = std::string(ownValuesFinding),
                          .message = fmt::format("each rank has its own value of {}, and only DCP output keeps "
                                                 "more than the first",
                                                 joinFirst(keys))});
    if (!m_disputed.empty())
        m_builder.report({.code = "mixed_saves",
                          .message = fmt::format("the ranks disagree about {}, so their files are of different "
                                                 "steps or runs",
                                                 joinFirst(m_disputed, 2)),
                          .advice = "Use a checkpoint that all ranks finished."});
}

std::string settingOf(const py::Value& value) {
    const std::optional<double> number = value.isTensor() ? py::scalarOf(value) : std::nullopt;
    return number ? fmt::format("{}", *number) : toText(py::describe(value));
}

py::Value RankValues::agreed(const Entry& entry) {
    const py::Value value = entry.value();
    if (!entry.copies.empty() && m_builder.isIntact(entry.chunks.front().file) &&
        std::ranges::any_of(entry.copies, [&](const Chunk& copy) {
            return m_builder.isIntact(copy.file) && settingOf(copy.root) != settingOf(value);
        }))
        m_disputed.push_back(entry.key);
    return value;
}

} // namespace shardscope::dcp
