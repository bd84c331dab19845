#include "engine/conversion/copy.h"

#include "engine/conversion/execute.h"

namespace shardscope {
namespace {

/// Each file becomes one tensor of bytes, so that the executor does the work. Links are followed, as a loader follows
/// them. `entered` has the folders on the way here, since a link to one of them or above would never end.
void addBytesOf(const Location& path, const std::string& name, std::vector<Location> entered, Layout& layout) {
    if (path.isFolder()) {
        const Location folder = path.resolved();
        if (std::ranges::any_of(entered, [&](const Location& above) { return above.isWithin(folder); }))
            return;
        entered.push_back(folder);
        for (const FolderEntry& entry : path.list())
            if (!entry.name.starts_with(".nfs") && (!entry.isLink || (path / entry.name).exists()))
                addBytesOf(path / entry.name, name.empty() ? entry.name : name + '/' + entry.name, entered, layout);
        return;
    }
    const FileStamp stamp = path.stamp();
    const Address start{static_cast<FileId>(layout.files.size()), 0};
    layout.files.push_back({.name = name, .location = path, .stamp = stamp, .records = {{0, stamp.size}}});
    Tensor& tensor = layout.tensors.emplace_back(Tensor{.name = name, .shape = {stamp.size}});
    tensor.content(role::weight, DType::U8).replicas = {
        {{fullSlice(tensor.shape), Placement::single(stamp.size, start)}}};
}

} // namespace

void copyCheckpoint(const Location& source, const Location& destination, Task& task) {
    const auto layout = std::make_shared<Layout>(Layout{.folder = source});
    addBytesOf(source, {}, {}, *layout);
    const Plan plan(layout, {*layout, std::vector<FileImage>(layout->files.size()), !source.isFolder()});
    execute(plan, destination.resolved(), {.force = true}, task);
}

} // namespace shardscope
