#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardscope {

/// A JSON document as a plain, copyable value. RapidJSON reads and writes the text, in json_text.cpp alone.
class Json {
public:
    using Array = std::vector<Json>;
    /// Members keep their order.
    using Object = std::vector<std::pair<std::string, Json>>;

    Json();
    Json(const Json& other);
    Json(Json&& other) noexcept;
    Json& operator=(const Json& other);
    Json& operator=(Json&& other) noexcept;
    ~Json();

    Json(bool value) : m_value(value) {}
    template <std::integral T>
    Json(T value) : m_value(static_cast<std::int64_t>(value)) {}
    Json(double value) : m_value(value) {}
    Json(const char* value);
    Json(std::string_view value);
    Json(std::string value);
    Json(Array value);
    Json(Object value);

    bool isNull() const { return std::holds_alternative<std::monostate>(m_value); }
    bool isBool() const { return std::holds_alternative<bool>(m_value); }
    bool isInteger() const { return std::holds_alternative<std::int64_t>(m_value); }
    bool isNumber() const { return isInteger() || std::holds_alternative<double>(m_value); }
    bool isString() const { return std::holds_alternative<std::string>(m_value); }
    bool isArray() const { return std::holds_alternative<Array>(m_value); }
    bool isObject() const { return std::holds_alternative<Object>(m_value); }

    // These throw an Error that names the expected and the found type.
    bool boolean() const;
    /// Also accepts an integer written as 5e8.
    std::int64_t integer() const;
    /// Also takes the strings "nan", "inf" and "-inf", which is how non-finite numbers are written.
    double number() const;
    const std::string& string() const;
    const Array& array() const;
    Array& array();
    const Object& object() const;
    Object& object();

    /// Returns nullptr if there is no such member, or this is no object. Of duplicate keys the last wins, as in Python.
    const Json* find(std::string_view key) const;
    /// Returns a JSON null if there is no such member.
    const Json& operator[](std::string_view key) const;
    /// Replaces or appends a member and returns it. Null becomes an object first.
    Json& set(std::string_view key, Json value);

    bool operator==(const Json& other) const;

private:
    [[noreturn]] void mismatch(std::string_view expected) const;

    std::variant<std::monostate, bool, std::int64_t, double, std::string, Array, Object> m_value;
};

inline constexpr int maxJsonDepth = 200;

/// Accepts comments, trailing commas, NaN and Infinity. Errors start with `origin`, line and column.
Json parseJson(std::string_view text, std::string_view origin);
/// Writes standard JSON, on one line or indented. Bytes that are not UTF-8 become U+FFFD.
std::string toText(const Json& json, bool indented = false);

} // namespace shardscope
