#include "tests/packaging/shell_steps.h"

#include <QProcess>

#include <sched.h>
#include <sys/mount.h>

#include <cstring>

namespace shardscope::testing {

Outcome shell(const std::string& script, const std::vector<std::string>& arguments) {
    QStringList words{"-euo", "pipefail", "-c", QString::fromStdString(script), "bash"};
    for (const std::string& argument : arguments)
        words << QString::fromStdString(argument);
    QProcess process;
    process.start("/bin/bash", words);
    process.closeWriteChannel();
    const bool exited = process.waitForFinished(2'000'000) && process.exitStatus() == QProcess::NormalExit;
    return {exited ? process.exitCode() : -1, process.readAllStandardOutput().toStdString(),
            process.readAllStandardError().toStdString()};
}

std::string outputOf(const std::string& script, const std::vector<std::string>& arguments) {
    const Outcome outcome = shell(script, arguments);
    if (outcome.status != 0) {
        // Qt Test cuts long messages short.
        fmt::print(stderr, "{}{}", outcome.output, outcome.errors);
        fail("status {} from: {}", outcome.status, script);
    }
    return outcome.output;
}

bool enterOwnMounts() {
    if (::unshare(CLONE_NEWNS) == 0 && ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0)
        return true;
    fmt::print("skipped: cannot make a mount namespace, which needs root: {}\n", std::strerror(errno));
    return false;
}

Mount::Mount(std::vector<std::string> options, fs::path folder) : m_folder(std::move(folder)) {
    if (!fs::exists(m_folder))
        fs::create_directories(m_folder);
    options.push_back(m_folder);
    outputOf(R"(mount --no-mtab "$@")", options);
}

Mount::~Mount() {
    ::umount2(m_folder.c_str(), MNT_DETACH);
}

std::unique_ptr<Mount> Mount::hide(const fs::path& folder) {
    return std::make_unique<Mount>(std::vector<std::string>{"-t", "tmpfs", "none"}, folder);
}

fs::path checkoutFolder() {
    return SHARDSCOPE_SOURCE_DIR;
}

fs::path buildFolder() {
    return fs::path(SHARDSCOPE_BIN_DIR).parent_path();
}

void requireDemoRuns(const std::string& program, const fs::path& out) {
    const std::string text =
        outputOf(R"(env -u DISPLAY -u WAYLAND_DISPLAY "$1" demo --steps 6 --out "$2")", {program, out});
    if (text.find("are identical") == std::string::npos)
        fail("the demo compared nothing: {}", text);
    outputOf(R"("$1" diff "$2/zero2" "$2/merged.safetensors" --weights-only)", {program, out});
    for (const char* view : {"run", "shards", "tensor"})
        if (!readFile(out / "pictures" / (std::string(view) + ".png")).starts_with("\x89PNG"))
            fail("the demo drew no picture of the view '{}'", view);
}

} // namespace shardscope::testing
