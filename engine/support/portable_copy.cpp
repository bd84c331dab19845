#include "engine/support/portable_copy.h"

#include <link.h>
#include <sys/auxv.h>

#include <map>

namespace shardscope {
namespace {

constexpr std::string_view programName = "shardscope.bin";

// An option of the loader, unlike LD_LIBRARY_PATH, does not reach ssh, mpirun or sbatch. The loader expands $ORIGIN
// itself, so the folder's name may hold a colon.
constexpr auto script = R"sh(#!/bin/sh
self=$(readlink -f -- "$0")
exec "${{self%/*}}/lib/{}" --library-path '$ORIGIN' "${{self%/*}}/lib/{}" "$@"
)sh";

/// The keys are the files' names in `lib/`.
using Files = std::map<fs::path, fs::path>;

Files loadedFiles() {
    Files files{{programName, executablePath()}};
    ::dl_iterate_phdr(
        [](dl_phdr_info* library, std::size_t, void* found) {
            const fs::path path = library->dlpi_name;
            // The program has no name here, and the kernel's own library no file.
            if (path.has_parent_path())
                static_cast<Files*>(found)->emplace(
                    library->dlpi_addr == ::getauxval(AT_BASE) ? portableLoaderName : path.filename(), path);
            return 0;
        },
        &files);
    return files;
}

} // namespace

bool runsFromPortableCopy() {
    return fs::read_symlink("/proc/self/exe").filename() == portableLoaderName;
}

void writePortableCopy(const fs::path& folder) {
    if (fs::exists(folder) && !fs::is_empty(folder))
        refuse("{} is not empty", folder.string());
    fs::create_directories(folder / "lib");
    if (runsFromPortableCopy())
        fs::copy(executablePath().parent_path() / "lib", folder / "lib");
    else
        for (const auto& [name, path] : loadedFiles())
            fs::copy_file(path, folder / "lib" / name);
    replaceFile(folder / "shardscope", fmt::format(script, portableLoaderName, programName));
    fs::permissions(folder / "shardscope", fs::perms::owner_exec | fs::perms::group_exec | fs::perms::others_exec,
                    fs::perm_options::add);
}

} // namespace shardscope
