#include "engine/models/pattern_set.h"

#include "engine/support/error.h"

#include <algorithm>

namespace shardscope {

PatternSet::PatternSet(const std::vector<std::string>& patterns) {
    if (patterns.empty())
        return;
    RE2::Options options(RE2::Quiet);
    options.set_max_mem(RE2::Options::kDefaultMaxMem + (std::ssize(patterns) << 15));
    m_set = std::make_shared<RE2::Set>(options, RE2::ANCHOR_BOTH);
    const auto add = [this](const std::string& pattern) { return m_set->Add(pattern, nullptr) >= 0; };
    if (!std::ranges::all_of(patterns, add) || !m_set->Compile())
        refuse("the {} patterns are too complex to be used together", patterns.size());
}

std::vector<int> PatternSet::matches(const std::string& name) const {
    std::vector<int> found;
    RE2::Set::ErrorInfo error{RE2::Set::kNoError};
    if (m_set && !m_set->Match(name, &found, &error) && error.kind != RE2::Set::kNoError)
        refuse("the patterns are too complex to be matched with {}", name);
    std::ranges::sort(found);
    return found;
}

} // namespace shardscope
