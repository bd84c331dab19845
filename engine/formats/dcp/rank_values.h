#pragma once

// Ranks that save without collectives each store every plain value, and nothing makes their copies agree.

#include "engine/formats/dcp/entries.h"

namespace shardscope::dcp {

class RankValues {
public:
    RankValues(LayoutBuilder& builder, Details& details) : m_builder(builder), m_details(details) {}

    /// Records each rank's value for one of the user's keys, if they differ.
    void keepIfOwn(const Entry& entry);
    /// Returns a value that all ranks of one save share, such as an optimizer's step.
    py::Value agreed(const Entry& entry);
    void report() const;

private:
    LayoutBuilder& m_builder;
    Details& m_details;
    std::vector<std::string> m_disputed;
};

/// Returns a text that is equal for equal settings. A plain description leaves out the value of a tensor.
std::string settingOf(const py::Value& value);

} // namespace shardscope::dcp
