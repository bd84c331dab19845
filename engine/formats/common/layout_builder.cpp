#include "engine/formats/common/layout_builder.h"

#include "engine/containers/safetensors_file.h"
#include "engine/containers/zip.h"
#include "engine/formats/common/stored_tensors.h"
#include "engine/layout/coverage.h"
#include "engine/layout/tensor_reader.h"
#include "engine/support/text.h"

namespace shardscope {

Tensor& TensorTable::obtain(const std::string& name, const Shape& shape) {
    const auto [found, isNew] = m_indices.try_emplace(name, m_tensors.size());
    if (isNew) {
        if (std::ssize(m_tensors) == maxTensors)
            refuse("it has more than {} tensors, which is the limit", formatCount(maxTensors));
        bytesOf(DType::C128, elementsOf(shape));
        m_tensors.push_back({.name = name, .shape = shape});
    }
    Tensor& tensor = m_tensors[found->second];
    if (tensor.shape != shape)
        refuse("{} has the shape {} in one place and {} in another", name, formatShape(tensor.shape),
               formatShape(shape));
    return tensor;
}

Tensor* TensorTable::find(const std::string& name) {
    const auto found = m_indices.find(name);
    return found == m_indices.end() ? nullptr : &m_tensors[found->second];
}

void TensorTable::addAlias(const std::string& alias, const Tensor& tensor) {
    const std::size_t index = indexOf(tensor.name);
    if (m_indices.emplace(alias, index).second)
        m_tensors[index].aliases.push_back(alias);
}

void addFull(Tensor& tensor, std::string_view role, DType dtype, Placement placement) {
    const bool hasSlice = !tensor.contents.empty() && !tensor.contents.front().replicas.empty() &&
                          !tensor.contents.front().replicas.front().empty() &&
                          isFull(*tensor.contents.front().replicas.front().front().slice, tensor.shape);
    SlicePtr slice = hasSlice ? tensor.contents.front().replicas.front().front().slice : fullSlice(tensor.shape);
    Content& content = tensor.content(role, dtype);
    if (content.dtype != dtype)
        refuse("{} ({}) is {} in one place and {} in another", tensor.name, role, nameOf(content.dtype), nameOf(dtype));
    content.replicas.push_back({{std::move(slice), std::move(placement)}});
}

LayoutBuilder::LayoutBuilder(Listing listing, const OpenOptions& options, Task& task)
    : listing(std::move(listing)), options(options), task(task) {
    layout.folder = this->listing.folder;
    layout.rules = options.rules;
}

FileId LayoutBuilder::expect(const std::string& name, int rank) {
    const auto [id, isNew] = m_ids.try_emplace(name, static_cast<FileId>(layout.files.size()));
    if (!isNew)
        return id->second;
    const auto listed = listing.files.find(name);
    const bool isListed = listed != listing.files.end();
    layout.files.push_back({.name = name, .location = isListed ? listed->second : listing.folder / name, .rank = rank});
    if (!isListed && (name.find('/') == std::string::npos || !(listing.folder / name).exists()))
        reject(id->second, FileStatus::Missing, "missing_shard", "is missing");
    return id->second;
}

void LayoutBuilder::addStray(const std::string& name, const std::string& reason) {
    const FileId file = expect(name);
    if (File& stray = layout.files[file]; stray.location.isFile())
        stray.stamp = stray.location.stamp();
    reject(file, FileStatus::Stray, "stray_shard", "does not belong to this save: " + reason);
}

void LayoutBuilder::checkPlausible(Index expectedFiles) const {
    if (expectedFiles > 4096 + 16 * std::ssize(listing.files))
        fail("{} should hold {}, and holds {}", listing.folder.string(), counted(expectedFiles, "file"),
             formatCount(std::ssize(listing.files)));
}

void LayoutBuilder::report(Finding finding) {
    const std::scoped_lock lock(m_reporting);
    layout.findings.push_back(std::move(finding));
}

void LayoutBuilder::reject(FileId id, FileStatus status, std::string_view code, const std::string& reason) {
    File& file = layout.files[id];
    if (file.status != FileStatus::Ok)
        return;
    file.status = status;
    const char* advice = code == "lfs_pointer"   ? "Fetch it with `git lfs pull`."
                         : code == "stray_shard" ? "Move it out of the folder."
                         : status == FileStatus::Missing
                             ? "Restore it, add the folder that holds it with --with, or use an earlier checkpoint."
                             : "Restore it from a copy, or use an earlier checkpoint.";
    report({.code = std::string(code), .message = file.name + " " + reason, .advice = advice, .file = file.name});
}

void LayoutBuilder::willParse(const std::vector<std::string>& names) {
    std::vector<const Input*> inputs;
    for (const std::string& name : names)
        if (const auto file = listing.files.find(name); file != listing.files.end() && file->second.isDistant())
            inputs.push_back((m_openedEarly[name] = file->second.open()).get());
    const auto fetchHeaders = [&](Index at, int) {
        task.checkCancelled();
        try {
            const ByteSource source(*inputs[at]);
            if (const std::string start = source.readUpTo(0, 32); startsSafetensors(start))
                source.willRead({{8, loadLittle<Index>(start, 0)}});
            else if (zip::startsArchive(start))
                zip::locate(source, zip::readDirectory(source));
        } catch (const Error&) {
            return; // The damage is reported when the file is parsed.
        }
    };
    parallelFor(std::ssize(inputs), fetchHeaders, distantRequests);
}

void LayoutBuilder::parse(FileId id, const std::function<void(const ByteSource&)>& parse) {
    task.checkCancelled();
    if (!isIntact(id))
        return;
    File& file = layout.files[id];
    std::unique_ptr<Input> handle;
    try {
        const auto early = m_openedEarly.find(file.name);
        handle = early != m_openedEarly.end() && early->second ? std::move(early->second) : file.location.open();
        file.stamp = handle->stamp();
        parse(ByteSource(*handle, 0, file.stamp.size));
    } catch (const Error& error) {
        if (error.kind() == Error::Kind::Cancelled)
            throw;
        constexpr std::string_view pointer = "version https://git-lfs";
        if (handle && file.stamp.size == 0)
            reject(id, FileStatus::Damaged, "empty_shard", "is empty");
        else if (handle && ByteSource(*handle, 0, file.stamp.size).readUpTo(0, pointer.size()) == pointer)
            reject(id, FileStatus::Damaged, "lfs_pointer", "is a Git LFS pointer, not the data");
        else
            reject(id, FileStatus::Damaged, "damaged_shard", fmt::format("is damaged: {}", error.what()));
    }
}

py::Value LayoutBuilder::loadTorch(FileId file) {
    py::Value root;
    parse(file, [&](const ByteSource& source) {
        TorchFile read = readTorchFile(source);
        layout.files[file].records = std::move(read.records);
        root = read.root;
    });
    return root;
}

void LayoutBuilder::loadTorch(const std::vector<FileId>& files,
                              const std::function<void(std::size_t, const py::Value&)>& use) {
    task.begin("Reading headers", std::ssize(files));
    forEachFile(layout, std::ssize(files), [&](Index index) {
        parse(files[index], [&](const ByteSource& source) {
            TorchFile read = readTorchFile(source, &pickles);
            layout.files[files[index]].records = std::move(read.records);
            use(index, read.root);
        });
        task.advance(1);
    });
}

Address LayoutBuilder::addressOf(FileId file, const py::TensorView& view) const {
    return isIntact(file) ? Address{file, view.storage->record, view.offset} : Address{file};
}

Placement LayoutBuilder::placementOf(FileId file, const py::TensorView& view) const {
    return Placement::single(elementsOf(view.shape), addressOf(file, view), view.contiguous() ? Shape() : view.strides);
}

void LayoutBuilder::markPadded(const Address& address) {
    if (address.record >= 0)
        layout.files[address.file].records[address.record].slack = Record::Slack::Padding;
}

void LayoutBuilder::markDuplicates(FileId file, const py::Value& value) {
    std::vector<Record>& records = layout.files[file].records;
    for (const StoredTensor& tensor : storedTensorsIn(value))
        if (const std::int32_t record = tensor.storage->record; record >= 0 && record < std::ssize(records))
            records[record].slack = Record::Slack::Duplicate;
}

void LayoutBuilder::addToGroup(int group, Tensor& tensor) {
    if (tensor.group)
        return;
    tensor.group = group;
    if (tensor.kind != TensorKind::Nameless)
        tensor.kind = TensorKind::Trainable;
    layout.state.groups[group].members.push_back(tensors.indexOf(tensor.name));
}

std::optional<bool> LayoutBuilder::roundsTo(const Tensor& tensor, const Content& master, const Content& weight) const
    try {
    const Range first{0, std::min<Index>(elementsOf(tensor.shape), 256)};
    std::vector<std::byte> rounded(bytesOf(weight.dtype, first.size()));
    std::vector<std::byte> stored(rounded.size());
    SourceFiles files(layout);
    TensorReader reader(files);
    reader.read({tensor, master, 0}, first, weight.dtype, rounded.data());
    reader.read({tensor, weight, 0}, first, weight.dtype, stored.data());
    return rounded == stored;
} catch (const Error&) {
    return std::nullopt;
}

Layout LayoutBuilder::finish() {
    layout.tensors.assign(std::make_move_iterator(tensors.all().begin()), std::make_move_iterator(tensors.all().end()));
    checkCoverage(layout);
    checkExpansion(layout);
    nameUnreadableTensors(layout);
    std::ranges::stable_sort(layout.findings, [](const Finding& a, const Finding& b) {
        if (a.severity != b.severity || a.file.empty() != b.file.empty())
            return a.severity != b.severity ? a.severity > b.severity : b.file.empty();
        return naturalLess(a.file, b.file);
    });
    return std::move(layout);
}

} // namespace shardscope
