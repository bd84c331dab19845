#include "engine/runs/config/config_section.h"

#include "engine/support/text.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardscope {
namespace {

bool isOff(const Json& value) {
    if (value.isObject())
        return value.find("enabled") ? isOff(value["enabled"]) : value.object().empty();
    return value.isNull() || value == Json(false) || value == Json("auto") || (value.isNumber() && value.number() == 0);
}

/// JSON has no comments, so people keep remarks under keys such as these.
bool isRemark(std::string_view key) {
    constexpr std::string_view beginnings[] = {"_", "#", "//", "$", "comment", "description", "note", "remark"};
    return std::ranges::any_of(beginnings, [&](std::string_view beginning) { return key.starts_with(beginning); });
}

std::size_t editDistance(std::string_view a, std::string_view b) {
    std::vector<std::size_t> row(b.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : a) {
        std::size_t diagonal = row[0]++;
        for (std::size_t j = 1; j < row.size(); ++j)
            diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])}));
    }
    return row.back();
}

} // namespace

ConfigSection::ConfigSection(Json* object, std::string path, std::vector<Finding>& findings)
    : m_object(object), m_path(std::move(path)), m_findings(&findings) {}

Json* ConfigSection::member(std::string_view key) {
    m_known.emplace(key);
    auto* found = const_cast<Json*>(m_object ? m_object->find(key) : nullptr);
    return found && !found->isNull() ? found : nullptr;
}

std::string ConfigSection::pathOf(std::string_view key) const {
    return fmt::format("{}{}{}", m_path, m_path.empty() || key.empty() ? "" : ".", key);
}

const Json& ConfigSection::raw(std::string_view key) {
    static const Json null;
    const Json* found = member(key);
    return found ? *found : null;
}

bool ConfigSection::isAuto(std::string_view key) {
    return raw(key).isString() && lowerCase(raw(key).string()) == "auto";
}

bool ConfigSection::given(std::string_view key) {
    return member(key) && !isAuto(key);
}

void ConfigSection::resolveAuto(std::string_view key, const Json& value) {
    if (!isAuto(key))
        return;
    *member(key) = value;
    report(Severity::Note, "auto_value", key, fmt::format("\"auto\" is {}", toText(value)));
}

template <class T, class Read>
T ConfigSection::read(std::string_view key, T fallback, Read convert) {
    if (!given(key)) {
        resolveAuto(key, toJson(fallback));
        return fallback;
    }
    try {
        return convert(raw(key));
    } catch (const Error& failure) {
        error(key, failure.what());
        return fallback;
    }
}

Index ConfigSection::integer(std::string_view key, Index fallback, Index least, Index most) {
    return read(key, fallback, [&](const Json& json) {
        const Index value = json.integer();
        if (value < least || value > most)
            refuse("must be at {} {}, not {}", value < least ? "least" : "most",
                   formatCount(value < least ? least : most), value);
        // DeepSpeed's loader wants 500000000 where the file may say 5e8.
        *member(key) = value;
        return value;
    });
}

double ConfigSection::number(std::string_view key, double fallback, NumberRange range) {
    return read(key, fallback, [&](const Json& json) {
        const double value = json.number();
        if (!std::isfinite(value))
            refuse("must be finite, not {}", value);
        if (value < range.least || value > range.most)
            refuse("must be at {} {}, not {}", value < range.least ? "least" : "most",
                   value < range.least ? range.least : range.most, value);
        return value;
    });
}

bool ConfigSection::flag(std::string_view key, bool fallback) {
    return read(key, fallback, [](const Json& json) { return json.boolean(); });
}

std::string ConfigSection::text(std::string_view key, const std::string& fallback) {
    return read(key, fallback, [](const Json& json) { return json.string(); });
}

std::size_t ConfigSection::choice(std::string_view key, Keys choices, std::size_t fallback) {
    const std::vector<std::string> names(choices.begin(), choices.end());
    const std::string chosen = text(key, names.at(fallback));
    const auto found = std::ranges::find(names, lowerCase(chosen), lowerCase);
    if (found != names.end())
        return static_cast<std::size_t>(found - names.begin());
    error(key, fmt::format("'{}' is not supported; choose one of {}", chosen, join(names, ", ")));
    return fallback;
}

std::vector<std::string> ConfigSection::texts(std::string_view key) {
    using Texts = std::vector<std::string>;
    return read(key, Texts(),
                [](const Json& json) { return json.isString() ? Texts{json.string()} : fromJson<Texts>(json); });
}

std::optional<std::pair<double, double>> ConfigSection::pair(std::string_view key) {
    const auto numbers = read(key, std::vector<double>(), [](const Json& json) {
        auto values = fromJson<std::vector<double>>(json);
        if (values.size() != 2 || !std::isfinite(values[0]) || !std::isfinite(values[1]))
            refuse("expected two finite numbers, found {}", toText(json));
        return values;
    });
    return numbers.empty() ? std::nullopt : std::optional(std::pair(numbers[0], numbers[1]));
}

ConfigSection ConfigSection::section(std::string_view key) {
    Json* found = member(key);
    if (found && !found->isObject())
        error(key, fmt::format("expected an object, found {}", toText(*found)));
    return {found && found->isObject() ? found : nullptr, pathOf(key), *m_findings};
}

std::vector<ConfigSection> ConfigSection::sections(std::string_view key) {
    std::vector<ConfigSection> items;
    Json* found = member(key);
    if (found && !(found->isArray() && std::ranges::all_of(found->array(), &Json::isObject)))
        error(key, "expected a list of objects");
    else if (found)
        for (Json& item : found->array())
            items.emplace_back(&item, fmt::format("{}.{}", pathOf(key), items.size()), *m_findings);
    return items;
}

void ConfigSection::ignore(Keys keys, std::string_view reason) {
    for (const std::string_view key : keys)
        if (const bool read = m_known.contains(key); member(key) && !read)
            report(Severity::Note, "ignored_key", key, fmt::format("ignored: {}", reason));
}

void ConfigSection::reject(Keys keys, std::string_view reason) {
    for (const std::string_view key : keys)
        if (!isOff(raw(key)))
            report(Severity::Error, "unsupported_key", key, fmt::format("would change the result: {}", reason));
}

void ConfigSection::rejectUnless(std::string_view key, const Json& neutral, std::string_view reason) {
    const Json& value = raw(key);
    const bool same = value.isNumber() && neutral.isNumber() ? value.number() == neutral.number() : value == neutral;
    if (given(key) && !same)
        report(Severity::Error, "unsupported_key", key, fmt::format("would change the result: {}", reason),
               fmt::format("Remove it, or set it to {}.", toText(neutral)));
}

void ConfigSection::report(Severity severity, std::string code, std::string_view key, std::string_view message,
                           std::string advice) {
    m_findings->push_back({.severity = severity,
                           .code = std::move(code),
                           .message = fmt::format("{}: {}", pathOf(key), message),
                           .advice = std::move(advice),
                           .key = pathOf(key)});
}

void ConfigSection::error(std::string_view key, std::string_view message, std::string advice) {
    report(Severity::Error, "bad_value", key, message, std::move(advice));
}

void ConfigSection::ignoreAllBut(const Json& own, std::string_view reason) {
    if (!m_object)
        return;
    for (const auto& [key, value] : m_object->object())
        if (!own.find(key) && !isRemark(key))
            ignore({key}, reason);
}

void ConfigSection::finish() {
    if (!m_object)
        return;
    for (const auto& [key, value] : m_object->object()) {
        if (m_known.contains(key) || value.isNull() || isRemark(key))
            continue;
        const auto distance = [name = lowerCase(key)](const std::string& known) { return editDistance(name, known); };
        const auto nearest = std::ranges::min_element(m_known, {}, distance);
        const bool close = nearest != m_known.end() && distance(*nearest) <= std::min<std::size_t>(2, key.size() / 3);
        report(Severity::Error, "unknown_key", key, "no such key is known here",
               close ? fmt::format("Did you mean {}?", *nearest)
                     : "Correct or remove it, or start its name with _ to keep it as a remark.");
    }
}

} // namespace shardscope
