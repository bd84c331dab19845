#include "engine/formats/common/stored_tensors.h"

#include "engine/containers/safetensors_file.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <unordered_set>

namespace shardscope {
namespace {

Purpose purposeOf(const std::string& key, DType dtype, const Shape& shape, bool isInOptimizer) {
    static const RE2 optimizer(R"((?i)optim|exp_avg|momentum)");
    // Error buffers are discarded by DeepSpeed on loading, and Transformer Engine's scales are measured anew.
    static const RE2 transient(R"((worker|server)_error|exp_avg_mask|_extra_state)");
    if (elementsOf(shape) <= 1)
        return Purpose::Counter;
    if (namesRandomState(key))
        return Purpose::RandomState;
    if (RE2::PartialMatch(key, transient))
        return Purpose::Bookkeeping;
    if (isInOptimizer || RE2::PartialMatch(key, optimizer))
        return Purpose::OptimizerState;
    return isFloating(dtype) ? Purpose::Weights : Purpose::Bookkeeping;
}

class Walker {
public:
    void visit(const py::Value& value, const std::string& key, bool isInOptimizer) {
        const py::Node* node = value.node();
        if (!node || value.isString() || !m_seen.insert(node).second)
            return;
        if (value.isTensor()) {
            const py::TensorView& view = value.tensor();
            return tensors.push_back({key, purposeOf(key, view.dtype, view.shape, isInOptimizer), view.storage});
        }
        isInOptimizer = isInOptimizer || isOptimizerStateDict(value);
        const auto below = [&](const std::string& name) { return key.empty() ? name : key + "." + name; };
        for (const auto& [name, child] : node->items)
            if (child.node())
                visit(child, below(name.isString() ? name.string() : toText(py::describe(name))), isInOptimizer);
        for (std::size_t index = 0; index < node->elements.size(); ++index)
            if (node->elements[index].node())
                visit(node->elements[index], below(std::to_string(index)), isInOptimizer);
        if (value.kind() == py::Kind::Object) {
            visit(node->call->arguments, key, isInOptimizer);
            visit(node->call->state.value_or(py::Value()), key, isInOptimizer);
        }
    }

    std::vector<StoredTensor> tensors;

private:
    std::unordered_set<const py::Node*> m_seen;
};

} // namespace

std::vector<StoredTensor> storedTensorsIn(const py::Value& value, const std::string& key) {
    Walker walker;
    walker.visit(value, key, false);
    return std::move(walker.tensors);
}

std::optional<StoredFile> readStoredFile(const Location& path) try {
    const std::unique_ptr<Input> input = path.open();
    const ByteSource source(*input);
    const std::string start = source.readUpTo(0, 32);
    if (startsTorchFile(start)) {
        const py::Value root = readTorchFile(source).root;
        const py::Value attributes =
            root.kind() == py::Kind::Object ? root.node()->call->state.value_or(py::Value()) : py::Value();
        return StoredFile{storedTensorsIn(root), attributes[ownMetadataKey].isString()};
    }
    if (!startsSafetensors(start))
        return std::nullopt;
    const SafetensorsFile read = readSafetensors(source);
    StoredFile file{.isMerged = std::ranges::count(read.metadata, ownMetadataKey, &Metadata::value_type::first) > 0};
    for (std::int32_t record = 0; record < std::ssize(read.entries); ++record) {
        const SafetensorsEntry& entry = read.entries[record];
        file.tensors.push_back({entry.name, purposeOf(entry.name, entry.dtype, entry.shape, false),
                                std::make_shared<py::Storage>(py::Storage{.record = record})});
    }
    return file;
} catch (const Error&) {
    return std::nullopt;
}

} // namespace shardscope
