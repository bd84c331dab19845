#pragma once

#include "engine/support/file.h"
#include "engine/support/json.h"

#include <QTest>

#include <functional>

/// Fails unless `text` contains `part`, and shows both.
#define VERIFY_CONTAINS(text, part)                                                                                    \
    do {                                                                                                               \
        const auto& haystack = std::string(text);                                                                      \
        const auto& needle = std::string(part);                                                                        \
        QVERIFY2(haystack.find(needle) != std::string::npos, ("'" + needle + "' is not in: " + haystack).c_str());     \
    } while (false)

namespace shardscope::testing {

/// Under tests/data/.
fs::path dataPath(const fs::path& relative);
/// The `checkpoint` folder of a case in tests/data/checkpoints/.
fs::path checkpointCase(std::string_view name);
/// Other people's files, which are not in the repository: $SHARDSCOPE_PUBLIC_DATA, or shared/public beside the
/// checkout.
fs::path publicPath(const fs::path& relative);
fs::path programPath(std::string_view name = "shardscope");

/// A temporary folder, with a space and an accent in its path.
class Scratch {
public:
    Scratch();
    ~Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    const fs::path& path() const { return m_path; }
    fs::path operator/(const fs::path& relative) const { return m_path / relative; }
    /// A writable copy of a file or folder.
    fs::path copy(const fs::path& source, const fs::path& name = "copy") const;

private:
    fs::path m_path;
};

struct Outcome {
    int status = -1;
    std::string output;
    std::string errors;
    Json json() const { return parseJson(output, "standard output"); }
};

Outcome runShardscope(const std::vector<std::string>& arguments, int timeoutSeconds = 300);

/// The message of the exception that `action` throws; empty if it throws none.
std::string errorOf(const std::function<void()>& action);

} // namespace shardscope::testing

namespace QTest {
template <>
inline char* toString(const std::string& text) {
    return qstrdup(text.c_str());
}
} // namespace QTest
