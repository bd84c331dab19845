#include "engine/support/json.h"

#include "engine/support/error.h"

#include <cmath>

namespace shardscope {

// These are out of line, because every user would otherwise compile the recursive variant's copies.
Json::Json() = default;
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;
Json::Json(const char* value) : m_value(std::string(value)) {}
Json::Json(std::string_view value) : m_value(std::string(value)) {}
Json::Json(std::string value) : m_value(std::move(value)) {}
Json::Json(Array value) : m_value(std::move(value)) {}
Json::Json(Object value) : m_value(std::move(value)) {}

bool Json::operator==(const Json& other) const {
    return m_value == other.m_value;
}

void Json::mismatch(std::string_view expected) const {
    refuse("expected {}, found {}", expected,
           isArray()    ? "a list"
           : isObject() ? "an object"
                        : toText(*this).substr(0, 60));
}

bool Json::boolean() const {
    if (!isBool())
        mismatch("true or false");
    return std::get<bool>(m_value);
}

std::int64_t Json::integer() const {
    if (isInteger())
        return std::get<std::int64_t>(m_value);
    const double* real = std::get_if<double>(&m_value);
    if (!real || std::trunc(*real) != *real || std::abs(*real) >= 0x1p63)
        mismatch("an integer");
    return static_cast<std::int64_t>(*real);
}

double Json::number() const {
    if (isInteger())
        return static_cast<double>(std::get<std::int64_t>(m_value));
    if (isString() && (string() == "nan" || string() == "inf" || string() == "-inf"))
        return std::stod(string());
    if (!isNumber())
        mismatch("a number");
    return std::get<double>(m_value);
}

const std::string& Json::string() const {
    if (!isString())
        mismatch("a string");
    return std::get<std::string>(m_value);
}

const Json::Array& Json::array() const {
    if (!isArray())
        mismatch("a list");
    return std::get<Array>(m_value);
}

Json::Array& Json::array() {
    return const_cast<Array&>(std::as_const(*this).array());
}

const Json::Object& Json::object() const {
    if (!isObject())
        mismatch("an object");
    return std::get<Object>(m_value);
}

Json::Object& Json::object() {
    return const_cast<Object&>(std::as_const(*this).object());
}

const Json* Json::find(std::string_view key) const {
    if (!isObject())
        return nullptr;
    for (auto member = object().rbegin(); member != object().rend(); ++member)
        if (member->first == key)
            return &member->second;
    return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
    static const Json null;
    const Json* member = find(key);
    return member ? *member : null;
}

Json& Json::set(std::string_view key, Json value) {
    if (isNull())
        m_value = Object();
    if (const Json* member = find(key))
        return *const_cast<Json*>(member) = std::move(value);
    return object().emplace_back(key, std::move(value)).second;
}

} // namespace shardscope
