#include "engine/support/error.h"
#include "engine/support/json.h"
#include "engine/support/text.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/reader.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace shardscope {
namespace {

class TreeBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TreeBuilder> {
public:
    bool Null() { return add(Json()); }
    bool Bool(bool value) { return add(value); }
    // Numbers arrive as text, because RapidJSON 1.1's exact conversion reads out of bounds on extreme exponents.
    bool RawNumber(const char* text, rapidjson::SizeType length, bool) {
        std::int64_t integer = 0;
        if (const auto [end, error] = std::from_chars(text, text + length, integer);
            error == std::errc() && end == text + length)
            return add(integer);
        double real = 0;
        if (std::from_chars(text, text + length, real).ec == std::errc())
            return add(real);
        m_problem = "The number is out of range.";
        return false;
    }
    bool String(const char* text, rapidjson::SizeType length, bool) { return add(std::string_view(text, length)); }
    bool Key(const char* text, rapidjson::SizeType length, bool) {
        m_open.back().object().emplace_back(std::string(text, length), Json());
        return true;
    }
    bool StartObject() { return open(Json::Object()); }
    bool StartArray() { return open(Json::Array()); }
    bool EndObject(rapidjson::SizeType) { return close(); }
    bool EndArray(rapidjson::SizeType) { return close(); }

    Json takeRoot() { return std::move(m_root); }
    const std::string& problem() const { return m_problem; }

private:
    bool add(Json value) {
        if (m_open.empty())
            m_root = std::move(value);
        else if (m_open.back().isArray())
            m_open.back().array().push_back(std::move(value));
        else
            m_open.back().object().back().second = std::move(value);
        return true;
    }
    bool open(Json container) {
        m_open.push_back(std::move(container));
        if (std::ssize(m_open) > maxJsonDepth)
            m_problem = fmt::format("Nested deeper than the limit of {}.", maxJsonDepth);
        return m_problem.empty();
    }
    bool close() {
        Json container = std::move(m_open.back());
        m_open.pop_back();
        return add(std::move(container));
    }

    std::vector<Json> m_open;
    Json m_root;
    std::string m_problem;
};

template <class Writer>
void writeString(Writer& writer, std::string_view text) {
    const std::string valid = validUtf8(text);
    writer.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
}

template <class Writer>
void write(Writer& writer, const Json& json) {
    if (json.isNull()) {
        writer.Null();
    } else if (json.isBool()) {
        writer.Bool(json.boolean());
    } else if (json.isInteger()) {
        writer.Int64(json.integer());
    } else if (json.isNumber()) {
        const double value = json.number();
        if (std::isfinite(value))
            writer.Double(value);
        else
            writer.String(std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
    } else if (json.isString()) {
        writeString(writer, json.string());
    } else if (json.isArray()) {
        writer.StartArray();
        for (const Json& item : json.array())
            write(writer, item);
        writer.EndArray();
    } else {
        writer.StartObject();
        for (const auto& [key, value] : json.object()) {
            writeString(writer, key);
            write(writer, value);
        }
        writer.EndObject();
    }
}

} // namespace

Json parseJson(std::string_view text, std::string_view origin) {
    constexpr unsigned flags = rapidjson::kParseCommentsFlag | rapidjson::kParseTrailingCommasFlag |
                               rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag |
                               rapidjson::kParseValidateEncodingFlag;
    rapidjson::MemoryStream stream(text.data(), text.size());
    TreeBuilder builder;
    const rapidjson::ParseResult result = rapidjson::Reader().Parse<flags>(stream, builder);
    if (result)
        return builder.takeRoot();
    const std::string_view before = text.substr(0, result.Offset());
    refuse("{}:{}:{}: not valid JSON. {}", origin, std::ranges::count(before, '\n') + 1,
           before.size() - (before.rfind('\n') + 1),
           builder.problem().empty() ? rapidjson::GetParseError_En(result.Code()) : builder.problem());
}

std::string toText(const Json& json, bool indented) {
    rapidjson::StringBuffer buffer;
    if (indented) {
        rapidjson::PrettyWriter writer(buffer);
        writer.SetIndent(' ', 2);
        write(writer, json);
    } else {
        rapidjson::Writer writer(buffer);
        write(writer, json);
    }
    return {buffer.GetString(), buffer.GetSize()};
}

} // namespace shardscope
