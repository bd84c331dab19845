// This program is installed as `shardscope-worker`. It finds this machine's libtorch and then executes the real worker,
// which holds no path of the machine that built it.

#include "app/worker/build_facts.h"
#include "engine/runs/folder/installed_worker.h"
#include "engine/support/process.h"
#include "engine/support/text.h"

#include <re2/re2.h>
#include <unistd.h>

using namespace shardscope;

namespace {

using namespace std::chrono_literals;

std::string_view majorOf(std::string_view version) {
    return version.substr(0, version.find('.'));
}

std::string wanted() {
    return fmt::format(
        "PyTorch {}{}", workerBuild.libtorch,
        workerBuild.libtorchCuda.empty() ? "" : fmt::format(" for CUDA {}", majorOf(workerBuild.libtorchCuda)));
}

/// Looks at one place after another, and remembers why each would not do.
class Search {
public:
    std::optional<fs::path> inFolder(const fs::path& torch) {
        if (!fs::exists(torch / "version.py") || !fs::exists(torch / "lib/libtorch_cpu.so"))
            return passOver(torch.string() + " is no PyTorch");
        const std::string text = readFile(torch / "version.py");
        std::string release;
        std::string cuda;
        RE2::PartialMatch(text, R"((?m)^__version__ = ['"]([^'"+]+))", &release);
        RE2::PartialMatch(text, R"((?m)^cuda\b[^=\n]*= ['"]([\d.]+))", &cuda);
        // libtorch promises no ABI between releases, and the loader would not notice a changed layout.
        if (release == workerBuild.libtorch &&
            (workerBuild.libtorchCuda.empty() || majorOf(cuda) == majorOf(workerBuild.libtorchCuda)))
            return torch;
        return passOver(
            fmt::format("{} is PyTorch {} for {}", torch.string(), release, cuda.empty() ? "CPUs" : "CUDA " + cuda));
    }

    std::optional<fs::path> ofPython(const std::string& python) {
        // Importing torch takes seconds. A folder named torch in the working folder is not the Python's own.
        constexpr auto script =
            "import importlib.util, os, sys\n"
            "sys.path[:] = filter(None, sys.path)\n"
            "spec = importlib.util.find_spec('torch')\n"
            "if spec and spec.origin: sys.stdout.buffer.write(b'\\0' + os.fsencode(spec.origin) + b'\\0')";
        if (python.find('/') == std::string::npos ? !findProgram(python) : !fs::exists(python))
            return passOver("there is no " + python);
        const CapturedOutput output = runAndCapture({.arguments = {python, "-c", script}}, 60s);
        const std::vector<std::string> parts = split(output.text, '\0');
        return parts.size() == 3 ? inFolder(fs::path(parts[1]).parent_path()) : passOver(python + " has no PyTorch");
    }

    [[noreturn]] void giveUp() const {
        const std::string environment = shellQuoted(cachedEnvironment().string());
        refuse("training needs {0}, but on {1} {2}. Set SHARDSCOPE_TORCH_PYTHON to a Python that has it, or install it "
               "where it is found without that: python3 -m venv {3} && {3}/bin/pip install torch=={4}",
               wanted(), hostName(), join(m_seen, ", and "), environment, workerBuild.libtorch);
    }

private:
    std::nullopt_t passOver(std::string reason) {
        m_seen.push_back(std::move(reason));
        return std::nullopt;
    }

    std::vector<std::string> m_seen;
};

/// Returns the `torch` folder of a usable PyTorch on this machine. Otherwise it refuses, and says what it found and how
/// to get one.
fs::path findLibTorch() {
    Search search;
    if (const std::string python = environmentValue("SHARDSCOPE_TORCH_PYTHON"); !python.empty()) {
        if (const auto torch = search.ofPython(python))
            return *torch;
        search.giveUp();
    }
    for (const fs::path folder : split(environmentValue("LD_LIBRARY_PATH"), ':'))
        if (std::error_code unreadable; folder.is_absolute() && fs::exists(folder / "libtorch_cpu.so", unreadable))
            if (const auto torch = search.inFolder(fs::canonical(folder).parent_path()))
                return *torch;
    for (const fs::path& python : {fs::path("python3"), cachedEnvironment() / "bin/python"})
        if (const auto torch = search.ofPython(python))
            return *torch;
    search.giveUp();
}

/// Lists the folders of that PyTorch's libraries, and of the CUDA runtime and NCCL that it loads.
std::vector<std::string> libraryFoldersOf(const fs::path& torch) {
    std::vector<std::string> folders{torch / "lib"};
    if (workerBuild.libtorchCuda.empty())
        return folders;
    const std::string loaded = runAndCapture({.arguments = {"ldd", torch / "lib/libtorch_cuda.so"}}, 60s).text;
    const auto folderOf = [&](const char* name) {
        std::string folder;
        if (!RE2::PartialMatch(loaded, RE2(fmt::format(R"(\slib{}\.so[.\d]* => (/.*)/)", name), RE2::Latin1), &folder))
            refuse("the PyTorch in {} lacks its lib{}; install it with its dependencies", torch.string(), name);
        return folder;
    };
    // The system's folder is searched anyway, and must not get ahead of an MPI that the user has loaded.
    for (const char* name : {"cudart", "nccl"})
        if (folderOf(name) != folderOf("c"))
            folders.push_back(folderOf(name));
    return folders;
}

std::string libtorchPlace() {
    try {
        return "in " + findLibTorch().string();
    } catch (const Error& error) {
        return fmt::format("not found: {}", error.what());
    }
}

[[noreturn]] void becomeWorker(std::vector<std::string> words) {
    std::vector<std::string> folders = libraryFoldersOf(findLibTorch());
    if (const std::string others = environmentValue("LD_LIBRARY_PATH"); !others.empty())
        folders.emplace_back(others);
    ::setenv("LD_LIBRARY_PATH", join(folders, ":").c_str(), 1);
    words.at(0) = workerBehind(executablePath());
    becomeProgram(std::move(words));
}

} // namespace

int main(int argc, char** argv) {
    const std::string_view argument = argc == 2 ? argv[1] : "";
    try {
        if (argument == "--help")
            fmt::print("{}", workerUsage);
        else if (argument == "--version")
            fmt::print("{}", describeWorker(libtorchPlace()));
        else if (argument == "--libtorch")
            fmt::print("{}\n", findLibTorch().string());
        else
            becomeWorker({argv, argv + argc});
        return 0;
    } catch (const std::exception& error) {
        fmt::print(stderr, "shardscope-worker: {}\n", error.what());
        return 2;
    }
}
