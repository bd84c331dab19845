#pragma once

// Plain structs and enums as JSON. A member `bytesSent` is the key "bytes_sent" and an enumerator `NotFinite` the
// string "not_finite", so renaming either changes a public spelling.

#include "engine/support/error.h"
#include "engine/support/json.h"

#include <optional>
#include <tuple>

/// Inside a struct: lists the members that are written and read.
#define SHARDSCOPE_FIELDS(...)                                                                                         \
    static constexpr std::string_view fieldNames = #__VA_ARGS__;                                                       \
    auto fields() {                                                                                                    \
        return std::tie(__VA_ARGS__);                                                                                  \
    }                                                                                                                  \
    auto fields() const {                                                                                              \
        return std::tie(__VA_ARGS__);                                                                                  \
    }

/// At namespace scope: defines an enum class whose values have names.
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
[[noreturn]] void rethrowUnderKey(const std::string& key, const Error& error);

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
    } else if constexpr (requires { value.fields(); }) {
        Json::Object members;
        members.reserve(detail::namesOf<T>().size());
        auto name = detail::namesOf<T>().begin();
        std::apply([&](const auto&... field) { (members.emplace_back(*name++, toJson(field)), ...); }, value.fields());
        return members;
    } else if constexpr (std::is_convertible_v<T, Json>) {
        return value;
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
    } else if constexpr (std::is_same_v<T, std::string>) {
        return json.string();
    } else if constexpr (detail::isOptional<T>) {
        return json.isNull() ? T() : T(fromJson<typename T::value_type>(json));
    } else if constexpr (requires { T::fieldNames; }) {
        T value{};
        json.object();
        auto name = detail::namesOf<T>().begin();
        const auto read = [&]<class Field>(Field& field) {
            if (const Json* member = json.find(*name))
                field = fromJson<Field>(*member);
            ++name;
        };
        try {
            std::apply([&](auto&... field) { (read(field), ...); }, value.fields());
        } catch (const Error& error) {
            detail::rethrowUnderKey(*name, error);
        }
        return value;
    } else {
        T items;
        items.reserve(json.array().size());
        for (const Json& item : json.array())
            items.push_back(fromJson<typename T::value_type>(item));
        return items;
    }
}

} // namespace shardscope
