#include "engine/layout/layout.h"

#include "engine/support/task.h"

namespace shardscope {

const Content* Tensor::find(std::string_view role) const {
    const auto found = std::ranges::find(contents, role, &Content::role);
    return found == contents.end() ? nullptr : &*found;
}

const Content* Tensor::bestWeights() const {
    const Content* master = find(role::master);
    return master ? master : find(role::weight);
}

DType Tensor::weightType() const {
    if (const Content* weight = find(role::weight); weight && !precision)
        return weight->dtype;
    return precision.value_or(contents.empty() ? DType::F32 : contents.front().dtype);
}

Content& Tensor::content(std::string_view role, DType dtype) {
    const auto found = std::ranges::find(contents, role, &Content::role);
    return found != contents.end() ? *found : contents.emplace_back(Content{std::string(role), dtype});
}

bool Layout::whole() const {
    return std::ranges::none_of(findings, [](const Finding& finding) { return finding.severity == Severity::Error; });
}

const Tensor* Layout::find(std::string_view name) const {
    for (const Tensor& tensor : tensors)
        if (tensor.name == name || std::ranges::find(tensor.aliases, name) != tensor.aliases.end())
            return &tensor;
    return nullptr;
}

Location Layout::location() const {
    const bool isLoneFile =
        std::ranges::count(files, false, &File::isBorrowed) == 1 && tag.empty() && !files.front().location.empty();
    return trainer ? trainer->location : !entry.empty() ? entry : isLoneFile ? files.front().location : folder;
}

Index Layout::byteOffsetOf(const Address& address, DType dtype) const {
    const File& file = files[static_cast<std::size_t>(address.file)];
    return file.records[static_cast<std::size_t>(address.record)].offset + bytesOf(dtype, address.element);
}

bool isDistant(const Layout& layout) {
    return std::ranges::any_of(layout.files, [](const File& file) { return file.location.isDistant(); });
}

void forEachFile(const Layout& layout, Index count, const std::function<void(Index)>& work) {
    // A shared file system takes a millisecond to open a file.
    constexpr int localThreads = 16;
    parallelFor(count, [&](Index item, int) { work(item); }, isDistant(layout) ? distantRequests : localThreads);
}

} // namespace shardscope
