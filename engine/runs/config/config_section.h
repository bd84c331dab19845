#pragma once

#include "engine/messages/run_config.h"
#include "engine/models/family.h"
#include "engine/support/finding.h"

#include <initializer_list>
#include <limits>
#include <set>

namespace shardscope {

struct NumberRange {
    double least = 0;
    double most = std::numeric_limits<double>::max();
};

/// Reads one object of a config. A bad value becomes a finding that starts with the key's path, and the default is used
/// in its place, so that one pass finds every fault. "auto" is replaced, in the document, by the value that it takes.
class ConfigSection {
public:
    using Keys = std::initializer_list<std::string_view>;
    /// This is beyond any real model or run, and small enough that a product of two cannot overflow.
    static constexpr Index largest = 2'000'000'000;

    ConfigSection(Json* object, std::string path, std::vector<Finding>& findings);

    bool present() const { return m_object != nullptr; }
    /// Returns null for an absent key. The key counts as read.
    const Json& raw(std::string_view key);
    /// A key is given if it is present, and not "auto".
    bool given(std::string_view key);
    bool isAuto(std::string_view key);

    Index integer(std::string_view key, Index fallback, Index least, Index most = largest);
    double number(std::string_view key, double fallback, NumberRange range = {});
    bool flag(std::string_view key, bool fallback);
    std::string text(std::string_view key, const std::string& fallback = {});
    /// Returns the position of the value in `choices`, whatever its letter case.
    std::size_t choice(std::string_view key, Keys choices, std::size_t fallback = 0);
    /// Accepts one text, or a list of them.
    std::vector<std::string> texts(std::string_view key);
    /// Accepts a list of exactly two numbers.
    std::optional<std::pair<double, double>> pair(std::string_view key);
    ConfigSection section(std::string_view key);
    std::vector<ConfigSection> sections(std::string_view key);
    /// If the key says "auto", it takes `value`.
    void resolveAuto(std::string_view key, const Json& value);

    /// These keys do not change the result. Those that are present are named.
    void ignore(Keys keys, std::string_view reason);
    /// These keys would change the result, unless they are off: false, 0, empty, or a section that is not enabled.
    void reject(Keys keys, std::string_view reason);
    /// Rejects a key unless it has the harmless value `neutral`.
    void rejectUnless(std::string_view key, const Json& neutral, std::string_view reason);
    void report(Severity severity, std::string code, std::string_view key, std::string_view message,
                std::string advice = {});
    void error(std::string_view key, std::string_view message, std::string advice = {});
    /// Ignores the keys that nothing has asked for, except the members of `own`.
    void ignoreAllBut(const Json& own, std::string_view reason);
    /// Every key that nothing has asked for is an error, unless it is a remark such as "_comment".
    void finish();

private:
    Json* member(std::string_view key);
    std::string pathOf(std::string_view key) const;
    template <class T, class Read>
    T read(std::string_view key, T fallback, Read convert);

    Json* m_object;
    std::string m_path;
    std::vector<Finding>* m_findings;
    std::set<std::string, std::less<>> m_known;
};

// These are the parts of checkConfig(). Each fills its share of the config, from what the earlier ones have read.

/// Sizes that are "auto" follow this width for a model that states none.
inline constexpr Index usualWidth = 1024;

/// Returns false, and reads nothing, if the model is a built-in one.
bool readTransformersModel(ConfigSection& root, RunConfig& config);
void readModel(ConfigSection& root, RunConfig& config, std::vector<Finding>& findings);
void readMoe(ConfigSection& root, RunConfig& config);
/// Patterns are not checked while the parameters are unknown, and so empty.
void readOptimizer(ConfigSection& root, RunConfig& config, const std::vector<ParameterSpec>& parameters);
void readScheduler(ConfigSection& root, RunConfig& config);

} // namespace shardscope
