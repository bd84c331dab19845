#pragma once

#include "engine/containers/torch_file.h"
#include "engine/formats/common/format.h"

#include <unordered_map>

namespace shardscope {

/// Tensors by name, in the order in which they were first met. References stay valid.
class TensorTable {
public:
    /// Finds the tensor, or appends it.
    Tensor& obtain(const std::string& name, const Shape& shape);
    /// Finds a tensor by name or alias.
    Tensor* find(const std::string& name);
    std::size_t indexOf(const std::string& name) const { return m_indices.at(name); }
    void addAlias(const std::string& alias, const Tensor& tensor);
    std::deque<Tensor>& all() { return m_tensors; }

private:
    std::deque<Tensor> m_tensors;
    std::unordered_map<std::string, std::size_t> m_indices;
};

/// Adds a replica of one part that holds the full tensor.
void addFull(Tensor& tensor, std::string_view role, DType dtype, Placement placement);

/// A reader fills this. It turns files that cannot be read into findings, which name the tensors in them.
class LayoutBuilder {
public:
    LayoutBuilder(Listing listing, const OpenOptions& options, Task& task);

    const Listing listing;
    const OpenOptions& options;
    Task& task;
    /// The layout gets its tensors from the table at the end.
    Layout layout;
    TensorTable tensors;
    /// The files that are loaded together share this.
    PickleCache pickles;

    /// Adds the file of that name, and reports it if it is missing. A name with folders is looked for on disk.
    FileId expect(const std::string& name, int rank = 0);
    bool isExpected(const std::string& name) const { return m_ids.contains(name); }
    bool isIntact(FileId file) const { return layout.files[file].status == FileStatus::Ok; }
    void addStray(const std::string& name, const std::string& reason);
    /// Refuses a number of files that the folder is nowhere near, before anything is allocated for them.
    void checkPlausible(Index expectedFiles) const;

    /// Fetches the headers of these files together, if they are distant, for a reader that parses them one by one.
    void willParse(const std::vector<std::string>& names);

    // Different files may be handled by different threads, between calls of expect().
    /// Opens the file for `parse`. An Error from there marks it as damaged.
    void parse(FileId file, const std::function<void(const ByteSource&)>& parse);
    /// Returns None if the file is missing or damaged.
    py::Value loadTorch(FileId file);
    /// Loads the files, many at once. An Error from `use` marks that file as damaged.
    void loadTorch(const std::vector<FileId>& files,
                   const std::function<void(std::size_t index, const py::Value& root)>& use);
    /// The file no longer counts as holding anything.
    void reject(FileId file, FileStatus status, std::string_view code, const std::string& reason);
    void report(Finding finding);

    /// Returns where a view lies. If the file is not intact, the view may be a sibling's and only its shape counts.
    Address addressOf(FileId file, const py::TensorView& view) const;
    Placement placementOf(FileId file, const py::TensorView& view) const;
    void markPadded(const Address& address);
    /// Records that the tensors in this value repeat ones that are read elsewhere, so they do not count as dropped.
    void markDuplicates(FileId file, const py::Value& value);

    void addToGroup(int group, Tensor& tensor);
    /// Tells from the first few values whether the master rounds to the weight. Returns nothing if it cannot tell.
    std::optional<bool> roundsTo(const Tensor& tensor, const Content& master, const Content& weight) const;

    Layout finish();

private:
    std::unordered_map<std::string, FileId> m_ids;
    std::map<std::string, std::unique_ptr<Input>> m_openedEarly;
    std::mutex m_reporting;
};

/// Returns the first of equally common values.
template <class T>
T mostCommon(const std::vector<T>& values) {
    std::map<T, Index> counts;
    for (const T& value : values)
        ++counts[value];
    return *std::ranges::max_element(values, {}, [&](const T& value) { return counts[value]; });
}

} // namespace shardscope
