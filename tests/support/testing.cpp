#include "tests/support/testing.h"

#include <QProcess>
#include <QTemporaryDir>

namespace shardscope::testing {

fs::path dataPath(const fs::path& relative) {
    return fs::path(SHARDSCOPE_SOURCE_DIR) / "tests/data" / relative;
}

fs::path checkpointCase(std::string_view name) {
    return dataPath("checkpoints") / name / "checkpoint";
}

fs::path publicPath(const fs::path& relative) {
    const char* folder = std::getenv("SHARDSCOPE_PUBLIC_DATA");
    return (folder ? fs::path(folder) : fs::path(SHARDSCOPE_SOURCE_DIR).parent_path() / "shared/public") / relative;
}

fs::path programPath(std::string_view name) {
    return fs::path(SHARDSCOPE_BIN_DIR) / name;
}

Scratch::Scratch() {
    QTemporaryDir folder(QDir::temp().filePath(QStringLiteral("shardscope té-XXXXXX")));
    if (!folder.isValid())
        fail("cannot make a temporary folder: {}", folder.errorString().toStdString());
    folder.setAutoRemove(false);
    m_path = folder.path().toStdString();
}

Scratch::~Scratch() {
    std::error_code ignored;
    fs::remove_all(m_path, ignored);
}

fs::path Scratch::copy(const fs::path& source, const fs::path& name) const {
    fs::path target = m_path / name;
    fs::create_directories(fs::is_directory(source) ? target : target.parent_path());
    if (fs::is_directory(source)) {
        for (const fs::directory_entry& entry : fs::directory_iterator(source))
            copy(entry.path(), name / entry.path().filename());
    } else {
        fs::copy_file(source, target);
        fs::permissions(target, fs::perms::owner_write, fs::perm_options::add);
    }
    return target;
}

Outcome runShardscope(const std::vector<std::string>& arguments, int timeoutSeconds) {
    QStringList words;
    for (const std::string& argument : arguments)
        words << QString::fromStdString(argument);
    QProcess process;
    process.start(QString::fromStdString(programPath().string()), words);
    process.closeWriteChannel();
    const bool exited = process.waitForFinished(timeoutSeconds * 1000) && process.exitStatus() == QProcess::NormalExit;
    return {exited ? process.exitCode() : -1, process.readAllStandardOutput().toStdString(),
            process.readAllStandardError().toStdString()};
}

std::string errorOf(const std::function<void()>& action) {
    try {
        action();
    } catch (const std::exception& error) {
        return error.what();
    }
    return {};
}

} // namespace shardscope::testing
