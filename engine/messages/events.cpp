#include "engine/messages/events.h"

#include "engine/support/text.h"

#include <chrono>
#include <cmath>

namespace shardscope {
namespace {

/// No run is this long; the limit keeps arithmetic on steps from overflowing.
constexpr Index maxStep = Index{1} << 50;

template <std::size_t I = 0>
std::optional<EventBody> bodyOf(const std::string& type, const Json& record) {
    if constexpr (I < std::variant_size_v<EventBody>) {
        using Body = std::variant_alternative_t<I, EventBody>;
        if (type != Body::type)
            return bodyOf<I + 1>(type, record);
        Body body = fromJson<Body>(record);
        if (body.step < 0 || body.step > maxStep)
            refuse("step {} is out of range", body.step);
        return body;
    }
    return std::nullopt;
}

std::optional<Event> parseEvent(std::string_view line) {
    const Json record = parseJson(line, "record");
    if (const Index version = record["v"].integer(); version != eventVersion)
        refuse("the record has version {}, and this program reads version {}", version, eventVersion);
    std::optional<EventBody> body = bodyOf(record["type"].string(), record);
    if (!body)
        return std::nullopt;
    return Event{fromJson<int>(record["attempt"]), record["time"].number(), std::move(*body)};
}

/// Rounds the long per-tensor lists and the times to six digits. A double's seventeen would double the file.
void shorten(Json& value) {
    if (value.isArray()) {
        for (Json& item : value.array())
            shorten(item);
    } else if (value.isNumber() && !value.isInteger()) {
        value = std::strtod(fmt::format("{:.6g}", value.number()).c_str(), nullptr);
    }
}

} // namespace

double secondsSinceEpoch() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string formatEvent(const Event& event) {
    Json::Object record{{"v", eventVersion}, {"attempt", event.attempt}, {"time", std::round(event.time * 1e3) / 1e3}};
    Json body = std::visit(
        [&](const auto& typed) {
            record.emplace_back("type", typed.type);
            return toJson(typed);
        },
        event.body);
    for (auto& [key, value] : body.object()) {
        if (value.isNull() || value == Json(false))
            continue;
        if (value.isArray() || key == "seconds" || key == "compute" || key == "communication" || key == "waiting")
            shorten(value);
        record.emplace_back(key, std::move(value));
    }
    return toText(std::move(record)) + '\n';
}

ParsedEvents parseEvents(std::string_view bytes) {
    ParsedEvents parsed;
    std::size_t begin = 0;
    for (std::size_t end = 0; (end = bytes.find('\n', begin)) != std::string_view::npos; begin = end + 1) {
        const std::string_view line = trimmed(bytes.substr(begin, end - begin));
        try {
            if (std::optional<Event> event = line.empty() ? std::nullopt : parseEvent(line))
                parsed.events.push_back(std::move(*event));
        } catch (const Error& error) {
            if (parsed.damagedLines++ == 0)
                parsed.firstDamage = error.what();
        }
    }
    parsed.consumedBytes = static_cast<Index>(begin);
    return parsed;
}

} // namespace shardscope
