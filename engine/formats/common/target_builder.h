#pragma once

#include "engine/containers/safetensors_file.h"
#include "engine/formats/common/format.h"
#include "engine/messages/checkpoint.h"

#include <unordered_map>

namespace shardscope {

/// A writer fills this with files, the records in them, and the parts of the source's tensors that go there.
class TargetBuilder {
public:
    TargetBuilder(const Layout& source, const ReshapeRequest& reshape, const MergeRequest& merge)
        : source(source), reshape(reshape), merge(merge) {}

    const Layout& source;
    /// One of these is the request, and the other asks for nothing.
    const ReshapeRequest& reshape;
    const MergeRequest& merge;
    Target target;

    /// A storage that the executor fills.
    struct Slot {
        std::shared_ptr<py::Storage> storage;
        Address address;
        py::Value view(const Shape& shape) const { return py::makeTensor(storage, storage->dtype, shape); }
    };

    FileId addFile(std::string name, int rank = 0);
    /// Adds another file with the same headers and records.
    FileId addTwin(FileId file, std::string name, int rank);
    /// The slot gets its place when an archive that refers to it is appended.
    Slot addSlot(FileId file, DType dtype, Index elements, Record::Slack slack = Record::Slack::Unused);
    void addPart(const Tensor& tensor, std::string_view role, DType dtype, std::size_t replica, Part part);
    /// Adds a slot that holds a full copy of one role of the tensor.
    py::Value addFull(FileId file, const Tensor& tensor, std::string_view role, DType dtype, std::size_t replica = 0);

    void appendBytes(FileId file, std::string bytes);
    /// Appends what torch.save would write, and returns its range. Tensors of the source in `root` are copied.
    Range appendArchive(FileId file, const py::Value& root);
    /// Appends the archive of one new slot, and returns where both lie. Archives of the same kind share their headers.
    std::pair<Address, Range> appendLoneTensor(FileId file, DType dtype, const Shape& shape);
    /// Record i of the file holds entry i.
    void appendSafetensors(FileId file, const std::vector<SafetensorsEntry>& entries, const Metadata& metadata);
    /// Adds a file that is copied as it is.
    void addCopy(std::string name, const Location& path);
    /// Copies a file of the source under its own name, and checks the CRCs of its records on the way.
    void addCheckedCopy(const File& original);
    /// Adds a file that stands for the one at `path`, with other content.
    void addRewritten(std::string name, const Location& path, std::string content);
    /// Tells whether the output copies or rewrites that file, or a file in that folder.
    bool copies(const Location& path) const;
    /// Returns the paths and offsets of the source's storages that archives have taken along as they are.
    const std::set<std::pair<Location, Index>>& copiedStorages() const { return m_copiedStorages; }

    /// Each message is kept once.
    void warn(std::string message);
    void require(std::string setting) { target.settings.push_back(std::move(setting)); }
    struct PieceCost {
        /// This is what planning and writing hold for one piece, as the `growth` benchmark measures it.
        Index bytes = 0;
        bool withMoments = true;
        /// A rank has a piece even of a tensor with too few rows to give it any.
        bool withEmpty = false;
    };
    /// A format that describes each rank's piece of each tensor calls this first. It refuses if that takes more memory
    /// than there is.
    void expectPieces(int ranks, const PieceCost& cost) const;
    /// Refuses a source with tensor-parallel slices that no rule joins.
    void requireFullTensors() const;

private:
    /// The archive of a lone tensor, with offsets from its start.
    struct LoneArchive {
        std::vector<FileImage::Literal> literals;
        std::vector<Index> crcFields;
        Index dataOffset = 0;
        Index bytes = 0;
    };

    /// Returns where the bytes start.
    Index append(FileId file, std::string bytes);

    std::unordered_map<const Tensor*, std::size_t> m_indices;
    /// The padding in a header depends on where in a block of 64 bytes the archive starts.
    std::map<std::tuple<DType, Shape, Index>, LoneArchive> m_loneArchives;
    std::set<Location> m_copied;
    std::set<std::pair<Location, Index>> m_copiedStorages;
};

/// Gives what torch.save would write for a value that holds no tensor of a file.
std::string archiveOf(const py::Value& root);

} // namespace shardscope
