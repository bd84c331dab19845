#pragma once

// A format is a reader, a writer and one entry in registry.cpp.

#include "engine/formats/common/file_names.h"
#include "engine/formats/common/target.h"
#include "engine/support/task.h"

#include <map>
#include <set>

namespace shardscope {

class LayoutBuilder;
class TargetBuilder;

struct OpenOptions {
    /// These hold more files of the same checkpoint, as on node-local disks.
    std::vector<fs::path> otherFolders;
    /// These are split rules, and the parameter names of each optimizer group in order, both as JSON text.
    std::string rules;
    std::string names;
    /// This is the model's config.json or its folder, where none lies beside the checkpoint.
    fs::path model;
    /// This checkpoint supplies the frozen weights that were not saved.
    fs::path base;
};

/// The names in a checkpoint's folder, listed once. The files of FSDP's two folders count too, as "folder/name".
struct Listing {
    Location folder;
    /// The user named this file of the folder. It is empty if the folder was named.
    std::string chosen;
    std::map<std::string, Location, std::less<>> files;
    std::set<std::string, std::less<>> folders;

    static Listing of(const Location& folder);
    /// Adds the files of another folder. The first of a name is kept.
    void include(const Location& other);
    bool has(std::string_view name) const { return files.contains(name); }
};

struct Format {
    std::string_view name;
    std::string_view title;
    /// This goes by file names alone. A chosen file must be part of the checkpoint.
    bool (*recognises)(const Listing&);
    void (*read)(LayoutBuilder&);
    /// A format that is only read has no writer.
    void (*write)(TargetBuilder&) = nullptr;
    /// These keys of a ReshapeRequest have a meaning for it, and any other degree or size is refused.
    std::vector<std::string_view> options;

    /// `merge` writes the formats of full tensors, and `reshape` the others.
    bool isConsolidated() const { return write && options.empty(); }
};

} // namespace shardscope
