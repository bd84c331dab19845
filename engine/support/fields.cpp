#include "engine/support/fields.h"

#include "engine/support/text.h"

#include <algorithm>
#include <cctype>

namespace shardscope::detail {

std::vector<std::string> snakeCaseList(std::string_view identifiers) {
    std::vector<std::string> names(1);
    for (const char c : identifiers) {
        if (c == ',') {
            names.emplace_back();
        } else if (c != ' ') {
            if (std::isupper(c) && !names.back().empty())
                names.back() += '_';
            names.back() += static_cast<char>(std::tolower(c));
        }
    }
    return names;
}

std::size_t indexOfName(const std::vector<std::string>& names, std::string_view name) {
    const auto found = std::ranges::find(names, lowerCase(name));
    if (found == names.end())
        refuse("'{}' is not one of: {}", name, join(names, ", "));
    return static_cast<std::size_t>(found - names.begin());
}

void rethrowUnderKey(const std::string& key, const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", key, error.what()));
}

} // namespace shardscope::detail
