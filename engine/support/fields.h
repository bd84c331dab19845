#pragma once

// Plain structs and enums as JSON. A member `bytesSent` is the key "bytes_sent" and an enumerator `NotFinite` the
// string "not_finite", so renaming either changes a public spelling.

#include "engine/support/error.h"
#include "engine/support/json.h"

#include <optional>

/// Inside a struct, this lists the members that are written and read.
#define SHARDSCOPE_FIELDS(...)                                                                                         \
    static constexpr std::string_view fieldNames = #__VA_ARGS__;                                                       \
    template <class Visit>                                                                                             \
    void visitFields(Visit visit) {                                                                                    \
        visit(__VA_ARGS__);                                                                                            \
    }

/// At namespace scope, this defines an enum class whose values have names.
#define SHARDSCOPE_ENUM(Name, ...)                                                                                     \
    enum class Name : std::uint8_t { __VA_ARGS__ };                                                                    \
    constexpr std::string_view enumeratorNames(Name) {                                                                 \
        return #__VA_ARGS__;                                                                                           \
    }                                                                                                                  \
    static_assert(true)

namespace shardscope {
namespace detail {

/// "bytesSent, NotFinite" gives {"bytes_sent", "not_finite"}.
std::vector<std::string> snakeCaseList(std::string_view identifiers);
std::size_t indexOfName(const std::vector<std::string>& names, std::string_view name);

// A struct only lists its members, and the loops over them are compiled once.
struct FieldWriter {
    const void* member;
    Json (*write)(const void* member);
};
struct FieldReader {
    void* member;
    void (*read)(const Json& json, void* member);
};
Json writeFields(const std::vector<std::string>& names, std::initializer_list<FieldWriter> fields);
void readFields(const Json& json, const std::vector<std::string>& names, std::initializer_list<FieldReader> fields);

template <class T>
Json writeMember(const void* member);
template <class T>
void readMember(const Json& json, void* member);

template <class T>
const std::vector<std::string>& namesOf() {
    if constexpr (std::is_enum_v<T>) {
        static const auto names = snakeCaseList(enumeratorNames(T{}));
        return names;
    } else {
        static const auto names = snakeCaseList(T::fieldNames);
        return names;
    }
}

template <class T>
inline constexpr bool isOptional = false;
template <class T>
inline constexpr bool isOptional<std::optional<T>> = true;

} // namespace detail

template <class Enum>
    requires std::is_enum_v<Enum>
const std::string& nameOf(Enum value) {
    return detail::namesOf<Enum>()[static_cast<std::size_t>(value)];
}

/// Ignores letter case. An unknown name is refused with the list of choices.
template <class Enum>
Enum enumFromName(std::string_view name) {
    return static_cast<Enum>(detail::indexOfName(detail::namesOf<Enum>(), name));
}

template <class T>
Json toJson(const T& value) {
    if constexpr (std::is_enum_v<T>) {
        return nameOf(value);
    } else if constexpr (detail::isOptional<T>) {
        return value ? toJson(*value) : Json();
    } else if constexpr (requires { T::fieldNames; }) {
        Json json;
        const_cast<T&>(value).visitFields([&]<class... Fields>(const Fields&... members) {
            json = detail::writeFields(detail::namesOf<T>(), {{&members, detail::writeMember<Fields>}...});
        });
        return json;
    } else if constexpr (std::is_convertible_v<T, Json>) {
        return value;
    } else if constexpr (std::is_convertible_v<T, std::string>) {
        return std::string(value);
    } else {
        Json::Array items;
        items.reserve(value.size());
        for (const auto& item : value)
            items.push_back(toJson(item));
        return items;
    }
}

/// Unknown keys are ignored and absent ones keep their defaults, so that old and new programs understand each other.
template <class T>
T fromJson(const Json& json) {
    if constexpr (std::is_same_v<T, Json>) {
        return json;
    } else if constexpr (std::is_enum_v<T>) {
        return enumFromName<T>(json.string());
    } else if constexpr (std::is_same_v<T, bool>) {
        return json.boolean();
    } else if constexpr (std::is_integral_v<T>) {
        if (!std::in_range<T>(json.integer()))
            refuse("{} is out of range", json.integer());
        return static_cast<T>(json.integer());
    } else if constexpr (std::is_floating_point_v<T>) {
        return static_cast<T>(json.number());
    } else if constexpr (std::is_convertible_v<std::string, T> && !detail::isOptional<T>) {
        return json.string();
    } else if constexpr (detail::isOptional<T>) {
        return json.isNull() ? T() : T(fromJson<typename T::value_type>(json));
    } else if constexpr (requires { T::fieldNames; }) {
        T value{};
        value.visitFields([&]<class... Fields>(Fields&... members) {
            detail::readFields(json, detail::namesOf<T>(), {{&members, detail::readMember<Fields>}...});
        });
        return value;
    } else {
        T items;
        items.reserve(json.array().size());
        for (const Json& item : json.array())
            items.push_back(fromJson<typename T::value_type>(item));
        return items;
    }
}

template <class T>
Json detail::writeMember(const void* member) {
    return toJson(*static_cast<const T*>(member));
}

template <class T>
void detail::readMember(const Json& json, void* member) {
    *static_cast<T*>(member) = fromJson<T>(json);
}

} // namespace shardscope
