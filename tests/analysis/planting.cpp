#include "tests/analysis/planting.h"

#include "engine/checkpoint/containers/safetensors_file.h"
#include "engine/checkpoint/open.h"
#include "engine/checkpoint/overlap.h"
#include "tests/fuzz/targets.h"

namespace shardscope::testing {
namespace {

void changeElement(const Layout& layout, const Tensor& tensor, const Content& content, std::size_t replica,
                   Index element, const std::function<float(float)>& change) {
    const Box cell{unflatten(element, tensor.shape), Shape(tensor.shape.size(), 1)};
    OverlapFinder().forEach(content.replicas.at(replica), cell, [&](const Overlap& overlap) {
        const Address address{overlap.piece.address.file, overlap.piece.address.record, overlap.element};
        const fs::path& path = layout.files[address.file].path;
        const Index offset = layout.byteOffsetOf(address, content.dtype);
        alignas(8) std::array<std::byte, 8> buffer{};
        const std::span stored = std::span(buffer).first(bytesOf(content.dtype, 1));
        FileHandle::openToRead(path).readAt(offset, stored);
        float value = 0;
        convertElements(content.dtype, stored.data(), DType::F32, reinterpret_cast<std::byte*>(&value), 1);
        value = change(value);
        convertElements(DType::F32, reinterpret_cast<std::byte*>(&value), content.dtype, stored.data(), 1);
        FileHandle::openToWrite(path).writeAt(offset, stored);
    });
}

} // namespace

void addEveryCase() {
    QTest::addColumn<QString>("name");
    for (const fs::directory_entry& entry : fs::directory_iterator(dataPath("checkpoints")))
        QTest::newRow(entry.path().filename().c_str()) << QString(entry.path().filename().c_str());
}

void plant(const fs::path& checkpoint, std::string_view name, std::string_view role, Range elements,
           const std::function<float(float)>& change, std::size_t replica) {
    const Layout layout = openCheckpoint(checkpoint);
    Index planted = 0;
    for (const Tensor& tensor : layout.tensors) {
        const Range range = intersect(elements, {0, elementsOf(tensor.shape)});
        if (const Content* content = name.empty() || tensor.name == name ? tensor.find(role) : nullptr)
            for (Index element = range.begin; element < range.end; ++element, ++planted)
                changeElement(layout, tensor, *content, replica, element, change);
    }
    if (planted == 0)
        fail("{} has no such elements of {} ({})", checkpoint.string(), name, role);
}

void editPickle(const fs::path& file, std::string_view from, std::string_view to) {
    const std::string archive = readFile(file);
    std::string pickle = fuzz::pickleIn(archive);
    replaceFile(file, fuzz::withPickle(archive, pickle.replace(pickle.find(from), from.size(), to)));
}

void restep(const fs::path& tagFolder, int step) {
    for (const fs::directory_entry& entry : fs::directory_iterator(tagFolder)) {
        const std::string archive = readFile(entry.path());
        std::string pickle = fuzz::pickleIn(archive);
        const std::size_t key = pickle.find("global_steps");
        if (key == pickle.npos)
            continue;
        const char twoBytes[] = {'M', static_cast<char>(step & 0xFF), static_cast<char>(step >> 8)};
        pickle.replace(pickle.find("K\x03", key + 14), 2, twoBytes, sizeof twoBytes);
        replaceFile(entry.path(), fuzz::withPickle(archive, pickle));
    }
}

void flipBit(const fs::path& file, Index byte, int bit) {
    std::string content = FileHandle::openToRead(file).readAt(byte, 1);
    content[0] = static_cast<char>(content[0] ^ (1 << bit));
    FileHandle::openToWrite(file).writeAt(byte, content);
}

fs::path writeTensor(const fs::path& file, const std::string& name, const Shape& shape,
                     const std::vector<float>& values) {
    fs::create_directories(file.parent_path());
    replaceFile(file, safetensorsHeader({{name, DType::F32, shape}}, {})
                          .append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
    return file;
}

std::vector<float> expectedValues(std::string_view name, std::string_view tensor) {
    const std::string bytes = readFile(dataPath("checkpoints") / name / "expected.safetensors");
    const SafetensorsFile file = readSafetensors(ByteSource(bytes));
    const Record& record =
        file.records.at(std::ranges::find(file.entries, tensor, &SafetensorsEntry::name) - file.entries.begin());
    std::vector<float> values(record.bytes / sizeof(float));
    std::memcpy(values.data(), bytes.data() + record.offset, record.bytes);
    return values;
}

const Finding* findingOf(const std::vector<Finding>& findings, std::string_view code) {
    const auto found = std::ranges::find(findings, code, &Finding::code);
    return found == findings.end() ? nullptr : &*found;
}

std::string textOf(const std::vector<Finding>& findings) {
    std::string text;
    for (const Finding& finding : findings)
        text += fmt::format("{} {}: {}\n", nameOf(finding.severity), finding.code, finding.message);
    return text;
}

void MemoryCheckpoint::add(const std::string& name, const Shape& shape, std::string_view role,
                           std::vector<float> values) {
    const Index count = std::ssize(values);
    const Index share = ceilDiv(count, layout.topology.dp);
    values.resize(share * layout.topology.dp);
    const float* data = m_values.emplace_back(std::move(values)).data();
    Shards shards;
    for (int rank = 0; rank < layout.topology.dp; ++rank) {
        shards.push_back({static_cast<FileId>(layout.files.size()), 0});
        layout.files.push_back({.name = fmt::format("rank{}", rank),
                                .rank = rank,
                                .records = {{0, share * 4}},
                                .memory = reinterpret_cast<const std::byte*>(data + rank * share)});
    }
    if (layout.tensors.empty() || layout.tensors.back().name != name)
        layout.tensors.push_back({.name = name, .kind = TensorKind::Trainable, .shape = shape});
    layout.tensors.back().content(role, DType::F32).replicas = {
        {{wholeSlice(shape), Placement::splitEvenly(count, std::make_shared<const Shards>(std::move(shards)), 0)}}};
}

} // namespace shardscope::testing
