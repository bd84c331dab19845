#include "engine/support/fields.h"

#include "engine/support/text.h"

#include <algorithm>
#include <cctype>

namespace shardscope::detail {

std::vector<std::string> snakeCaseList(std::string_view identifiers) {
    std::vector<std::string> names(identifiers.empty() ? 0 : 1);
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

Json writeFields(const std::vector<std::string>& names, std::initializer_list<FieldWriter> fields) {
    Json::Object members;
    members.reserve(fields.size());
    for (const FieldWriter& field : fields)
        members.emplace_back(names[members.size()], field.write(field.member));
    return members;
}

void readFields(const Json& json, const std::vector<std::string>& names, std::initializer_list<FieldReader> fields) {
    json.object(); // This refuses any other type.
    auto name = names.begin();
    for (const FieldReader& field : fields) {
        try {
            if (const Json* member = json.find(*name))
                field.read(*member, field.member);
        } catch (const Error& error) {
            throw Error(error.kind(), fmt::format("{}: {}", *name, error.what()));
        }
        ++name;
    }
}

} // namespace shardscope::detail
