#include "engine/runs/launchers/python_worker.h"

#include "engine/runs/folder/installed_worker.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// The package lies beside the program in a build folder, below libexec/ once installed, and around it in a wheel.
fs::path folderOfPackage() {
    const fs::path prefix = fs::weakly_canonical(executablePath()).parent_path().parent_path();
    for (const fs::path& folder : {prefix / "python", prefix / "libexec/shardscope/python", prefix.parent_path()})
        if (fs::exists(folder / "shardscope/_torch_release.py"))
            return folder;
    refuse("this Shardscope was built without its engine for Python. Install the package shardscope-training, or "
           "build with SHARDSCOPE_TRAINING on");
}

std::vector<std::string> findPythonWorker() {
    // The package replaces the working folder on the path, so that no file of the user's hides a module.
    const auto command = [package = folderOfPackage()](const std::string& python, std::string_view module) {
        return std::vector<std::string>{
            python, "-c",
            fmt::format("import sys; sys.path[0] = sys.argv[1]; from shardscope.{} import main; main()", module),
            package};
    };
    const std::string chosen = environmentValue("SHARDSCOPE_TORCH_PYTHON");
    std::vector<std::string> problems;
    for (const std::string& name : chosen.empty()
                                       ? std::vector<std::string>{"python3", cachedEnvironment() / "bin/python"}
                                       : std::vector{chosen}) {
        const std::optional<fs::path> python = name.find('/') == std::string::npos ? findProgram(name) : name;
        if (!python || !fs::exists(*python)) {
            problems.push_back("there is no " + name);
            continue;
        }
        const CapturedOutput answer =
            runAndCapture({.arguments = command(*python, "_torch_check")}, std::chrono::seconds(60));
        if (answer.succeeded())
            return command(*python, "torch._fine_tune");
        const std::string_view text = trimmed(answer.text);
        problems.push_back(fmt::format("{}: {}", name, text.substr(text.rfind('\n') + 1)));
    }
    refuse("fine-tuning needs a Python with PyTorch and transformers ({}). Set SHARDSCOPE_TORCH_PYTHON to one",
           join(problems, "; "));
}

} // namespace

const std::vector<std::string>& pythonWorker() {
    static const std::vector<std::string> command = findPythonWorker();
    return command;
}

} // namespace shardscope
