#pragma once

#include <re2/re2.h>
#include <re2/set.h>

#include <memory>

namespace shardscope {

/// Matches a whole name against many patterns at once. AutoTP writes a pattern for each tensor, and trying them in turn
/// would take their square.
class PatternSet {
public:
    PatternSet() = default;
    /// The patterns are valid.
    explicit PatternSet(const std::vector<std::string>& patterns);

    /// Returns the positions of the patterns that match, in ascending order.
    std::vector<int> matches(const std::string& name) const;

private:
    std::shared_ptr<RE2::Set> m_set;
};

} // namespace shardscope
