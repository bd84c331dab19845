#pragma once

// A format is a reader, a writer and one entry in registry.cpp. Nothing outside formats/ knows any of them.

#include "engine/formats/common/target.h"
#include "engine/formats/open.h"

#include <map>
#include <set>

namespace shardscope {

class LayoutBuilder;
class TargetBuilder;

/// The names in a checkpoint's folder, listed once. The files of FSDP's two folders count too, as "folder/name".
struct Listing {
    fs::path folder;
    /// The file that the user named, if any.
    std::string chosen;
    std::map<std::string, fs::path, std::less<>> files;
    std::set<std::string, std::less<>> folders;

    static Listing of(const fs::path& folder);
    /// Adds the files of another folder. The first of a name is kept.
    void include(const fs::path& other);
    bool has(std::string_view name) const { return files.contains(name); }
};

struct Format {
    std::string_view name;
    std::string_view description;
    /// By file names. With a chosen file, only if that file is part of the checkpoint.
    bool (*recognises)(const Listing&);
    void (*read)(LayoutBuilder&);
    /// Null if it is only read.
    void (*write)(TargetBuilder&);
    /// A target of `merge` rather than `reshape`.
    bool consolidated = false;
};

/// In the order in which they are tried.
const std::vector<Format>& formats();
/// The first that recognises the listing; null if none does.
const Format* formatOf(const Listing& listing);
const Format& formatNamed(std::string_view name);

/// Whether a name from inside a checkpoint is one file or folder name, and so cannot lead elsewhere.
bool isPlainName(std::string_view name);

/// What the names of a series, such as layers or steps, have in common.
std::string withoutDigits(std::string name);

/// The numbers that stand for the braces in a pattern such as "layer_{}-model_{}.pt", if the name fits it.
std::optional<std::vector<int>> matchNumbers(std::string_view name, std::string_view pattern);

} // namespace shardscope
