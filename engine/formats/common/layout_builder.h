#pragma once

#include "engine/containers/torch_file.h"
#include "engine/formats/common/format.h"

#include <unordered_map>

namespace shardscope {

/// Tensors by name, in the order in which they were first met. References stay valid.
class TensorTable {
public:
    /// Finds or appends.
    Tensor& obtain(const std::string& name, const Shape& shape);
    /// By name or alias.
    Tensor* find(const std::string& name);
    std::size_t indexOf(const std::string& name) const { return m_indices.at(name); }
    void addAlias(const std::string& alias, const Tensor& tensor);
    std::deque<Tensor>& all() { return m_tensors; }

private:
    std::deque<Tensor> m_tensors;
    std::unordered_map<std::string, std::size_t> m_indices;
};

/// Adds a replica of one part that holds the whole tensor.
void addFull(Tensor& tensor, std::string_view role, DType dtype, Placement placement);

/// What a reader fills. It turns files that cannot be read into findings, and names the tensors that they lose.
class LayoutBuilder {
public:
    LayoutBuilder(Listing listing, const OpenOptions& options, Task& task);

    const Listing listing;
    const OpenOptions& options;
    Task& task;
    /// Its tensors are taken from the table at the end.
    Layout layout;
    TensorTable tensors;

    /// The file of that name, which is reported missing unless it exists. A name with folders is looked for on disk.
    FileId expect(const std::string& name, int rank = 0);
    bool isExpected(const std::string& name) const { return m_ids.contains(name); }
    bool isIntact(FileId file) const { return layout.files[file].status == FileStatus::Ok; }
    void addStray(const std::string& name, const std::string& reason);
    /// Refuses a number of files that the folder is nowhere near, before anything is allocated for them.
    void checkPlausible(Index expectedFiles) const;

    // Different files may be handled by different threads, between calls of expect().
    /// Opens the file for `parse`. An Error from there marks it as damaged.
    void parse(FileId file, const std::function<void(const ByteSource&)>& parse);
    /// None if the file is missing or damaged.
    py::Value loadTorch(FileId file, PickleCache* cache = nullptr);
    /// Loads the files on all cores. An Error from `use` marks that file as damaged.
    void loadTorch(const std::vector<FileId>& files,
                   const std::function<void(std::size_t index, const py::Value& root)>& use);
    /// The file no longer counts as holding anything.
    void reject(FileId file, FileStatus status, std::string_view code, const std::string& reason);
    void report(Finding finding);

    /// Where a view lies. If the file is not intact, the view may be a sibling's and only its shape counts.
    Address addressOf(FileId file, const py::TensorView& view) const;
    Placement placementOf(FileId file, const py::TensorView& view) const;
    void markPadded(const Address& address);
    /// The tensors in this value of the file repeat ones that are read elsewhere, so dropping them loses nothing.
    void markDuplicates(FileId file, const py::Value& value);

    void addToGroup(int group, Tensor& tensor);
    /// Reads the first few values of both, and tells whether the master rounds to the weight. Empty if it cannot tell.
    std::optional<bool> roundsTo(const Tensor& tensor, const Content& master, const Content& weight) const;

    Layout finish();

private:
    std::unordered_map<std::string, FileId> m_ids;
    std::mutex m_reporting;
};

/// What most of them are; of equally common ones, the first.
template <class T>
T mostCommon(const std::vector<T>& values) {
    std::map<T, Index> counts;
    for (const T& value : values)
        ++counts[value];
    return *std::ranges::max_element(values, {}, [&](const T& value) { return counts[value]; });
}

} // namespace shardscope
