#include "engine/checkpoint/open.h"

#include "engine/checkpoint/formats/layout_builder.h"
#include "engine/checkpoint/formats/registry.h"
#include "engine/checkpoint/staging.h"
#include "engine/support/byte_order_mark.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// A run folder, its checkpoints, a Trainer's step, and the tag.
constexpr int deepestSearch = 3;

const Format* formatOf(const Listing& listing) {
    const auto found =
        std::ranges::find_if(formats(), [&](const Format& format) { return format.recognises(listing); });
    return found == formats().end() ? nullptr : &*found;
}

/// The folder that a save folder's marker names, if it has a marker.
std::optional<std::string> tagOf(const Listing& listing) {
    for (const TagMarker& marker : tagMarkers()) {
        if (!listing.has(marker.file) || !(listing.chosen.empty() || listing.chosen == marker.file))
            continue;
        const std::string text(withoutByteOrderMark(readFile(listing.folder / marker.file, 4096)));
        std::string tag = marker.folderOf(trimmed(text));
        while (tag.ends_with('/'))
            tag.pop_back();
        if (!isPlainName(tag))
            refuse("{} must hold the name of a folder beside it, and holds '{}'",
                   (listing.folder / marker.file).string(), trimmed(text));
        return tag;
    }
    return std::nullopt;
}

std::vector<std::string> naturallySorted(std::vector<std::string> names) {
    std::ranges::sort(names, naturalLess);
    return names;
}

void collect(const Listing& listing, int depth, std::vector<fs::path>& found) {
    const Format* format = formatOf(listing);
    if (format && !format->wholeTensors)
        return found.push_back(listing.folder);
    const std::size_t before = found.size();
    for (const std::string& name : naturallySorted({listing.folders.begin(), listing.folders.end()})) {
        std::error_code error;
        const bool isReadable = (fs::directory_iterator(listing.folder / name, error), !error);
        if (depth < deepestSearch && isReadable && !name.starts_with('.'))
            collect(Listing::of(listing.folder / name), depth + 1, found);
    }
    if (found.size() > before)
        return;
    if (format)
        return found.push_back(listing.folder);
    std::vector<std::string> loose;
    for (const auto& [name, path] : listing.files)
        if (isCheckpointFileName(name) && !name.starts_with('.'))
            loose.push_back(name);
    for (const std::string& name : naturallySorted(std::move(loose)))
        found.push_back(listing.folder / name);
}

std::string withoutDigits(std::string text) {
    std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
    return text;
}

[[noreturn]] void refuseUnknown(const fs::path& path, const Listing& listing) {
    std::vector<std::string> names(listing.folders.begin(), listing.folders.end());
    for (const auto& [name, file] : listing.files)
        names.push_back(name);
    std::string found = describeForeign(listing);
    if (found.empty())
        found = !listing.chosen.empty() ? "a file of another kind"
                : names.empty()         ? "an empty folder"
                                        : joinFirst(names);
    std::vector<std::string> supported;
    for (const Format& format : formats())
        supported.emplace_back(format.description);
    refuseInLines({fmt::format("{} is not a checkpoint that Shardscope reads.", path.string()),
                   fmt::format("Found: {}.", found), fmt::format("Supported: {}.", join(supported, "; "))});
}

struct Located {
    Listing listing;
    const Format* format;
    std::vector<Finding> notes;
};

Located locate(const fs::path& path) {
    const bool isFolder = fs::is_directory(path);
    Listing listing = Listing::of(isFolder ? path : path.parent_path());
    listing.chosen = isFolder ? "" : path.filename().string();
    if (const std::optional<std::string> tag = tagOf(listing)) {
        if (!listing.folders.contains(*tag))
            fail("{} names {} as its latest checkpoint, and that folder is missing; `shardscope latest` finds the "
                 "newest whole one",
                 listing.folder.string(), *tag);
        listing = Listing::of(listing.folder / *tag);
    }
    if (const Format* format = formatOf(listing))
        return {std::move(listing), format};
    std::vector<fs::path> found;
    if (listing.chosen.empty() && describeForeign(listing).empty())
        collect(listing, 0, found);
    if (found.empty())
        refuseUnknown(path, listing);
    // A run folder leads to its save folder, whose marker says which tag counts.
    const fs::path parent = found.back().parent_path();
    const bool oneParent =
        std::ranges::all_of(found, [&](const fs::path& each) { return each.parent_path() == parent; });
    if (oneParent && parent != listing.folder && tagOf(Listing::of(parent)))
        return locate(parent);
    std::vector<std::string> names;
    for (const fs::path& each : found)
        names.push_back(each.lexically_relative(listing.folder));
    if (std::ranges::any_of(
            names, [&](const std::string& name) { return withoutDigits(name) != withoutDigits(names.back()); }))
        refuse("{} holds {}; name one of them: {}", path.string(), counted(std::ssize(names), "checkpoint"),
               joinFirst(names));
    Located located = locate(found.back());
    if (found.size() > 1)
        located.notes.push_back({.severity = Severity::Warning,
                                 .code = "several_checkpoints",
                                 .message = fmt::format("{} holds {}; this is the last, {}", path.string(),
                                                        counted(std::ssize(names), "checkpoint"), names.back())});
    return located;
}

fs::path existing(const fs::path& path) {
    std::error_code error;
    if (!fs::exists(path, error))
        refuse("cannot open {}: {}", path.string(), error ? error.message() : "no such file or folder");
    if (Staging::contains(path))
        refuse("{} is the unfinished output of a conversion", path.string());
    return fs::is_directory(path) ? fs::canonical(path) : resolvedDestination(path);
}

} // namespace

Layout openCheckpoint(const fs::path& path, const OpenOptions& options, Task& task) {
    Located located = locate(enclosingCheckpoint(existing(path)));
    const fs::path name = located.listing.folder.filename();
    for (const fs::path& other : options.otherFolders) {
        const fs::path folder = existing(other);
        located.listing.include(fs::is_directory(folder / name) ? folder / name : locate(folder).listing.folder);
    }
    LayoutBuilder builder(std::move(located.listing), options, task);
    builder.layout.format = located.format->name;
    builder.layout.findings = std::move(located.notes);
    try {
        located.format->read(builder);
        return builder.finish();
    } catch (const Error& error) {
        if (error.kind() != Error::Kind::Input)
            throw;
        refuse("{}: {}", path.string(), error.what());
    }
}

Layout openCheckpoint(const fs::path& path) {
    Task task;
    return openCheckpoint(path, {}, task);
}

std::vector<fs::path> listCheckpoints(const fs::path& folder) {
    if (!fs::is_directory(existing(folder)))
        return {folder};
    std::vector<fs::path> found;
    collect(Listing::of(folder), 0, found);
    return found;
}

void requireWhole(const Layout& layout) {
    constexpr std::size_t mostShown = 8;
    std::vector<std::string> lines;
    std::string advice;
    for (const Finding& finding : layout.findings) {
        if (finding.severity != Severity::Error)
            continue;
        const bool namesLost = !finding.tensors.empty() && finding.rank;
        lines.push_back(
            finding.message +
            (namesLost ? fmt::format(" (rank {}; it holds {})", *finding.rank, joinFirst(finding.tensors, 3)) : ""));
        advice = advice.empty() ? finding.advice : advice;
    }
    if (lines.empty())
        return;
    if (lines.size() > mostShown + 1) {
        lines[mostShown] = fmt::format("and {} more, which `shardscope verify` lists", lines.size() - mostShown);
        lines.resize(mostShown + 1);
    }
    failWithList(fmt::format("the checkpoint in {} is not whole:", layout.folder.string()), lines, advice);
}

} // namespace shardscope
