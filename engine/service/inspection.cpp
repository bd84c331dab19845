#include "engine/edits/dequantize.h"
#include "engine/layout/expression.h"
#include "engine/models/model.h"
#include "engine/models/split_rules.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/shown_layouts.h"

#include <map>

namespace shardscope {
namespace {

/// Unless files are damaged, it counts by parts rather than by pieces, of which a large run has tens of millions.
class ByteCounter {
public:
    explicit ByteCounter(const Layout& layout) : m_layout(layout), m_isWhole(layout.whole()) {
        for (const File& file : layout.files)
            for (const Record& record : file.records)
                if (file.status == FileStatus::Ok)
                    m_slack[record.slack] = checkedAdd(m_slack[record.slack], record.bytes);
    }

    /// Returns the bytes of the tensor's own elements.
    Index add(const Part& part, DType dtype) {
        Index used = 0;
        const std::vector<Block>& blocks = part.slice->blocks;
        const bool isUnpadded = blocks.size() == 1 && blocks.front().box.size == part.slice->shape;
        const auto addRange = [&](const Address& address, Range range) {
            Index elements = isUnpadded ? range.size() : 0;
            for (const Block& block : isUnpadded ? std::vector<Block>() : blocksIn(*part.slice, range))
                elements += elementsOf(block.box.size);
            used += bytesOf(dtype, elements);
            if (address.record < 0 || m_layout.files[address.file].status != FileStatus::Ok)
                return;
            m_slack[m_layout.files[address.file].records[address.record].slack] -= bytesOf(dtype, range.size());
            m_slack[Record::Slack::Padding] += bytesOf(dtype, range.size() - elements);
        };
        if (!part.placement.shards() || !m_isWhole)
            part.placement.forEachPiece([&](const Piece& piece) { addRange(piece.address, piece.range); });
        else if (const Range shards = part.placement.shardsUsed(); !shards.empty())
            addRange(part.placement.pieceInShard(shards.begin).address, {0, elementsOf(part.slice->shape)});
        return used;
    }

    Index slack(Record::Slack kind) { return std::max<Index>(m_slack[kind], 0); }

private:
    const Layout& m_layout;
    bool m_isWhole;
    std::map<Record::Slack, Index> m_slack;
};

void countBytes(const Layout& layout, InspectReply& reply) {
    ByteCounter counter(layout);
    for (const Tensor& tensor : layout.tensors) {
        for (const Content& content : tensor.contents) {
            auto total = std::ranges::find(reply.bytesByRole, content.role, &RoleBytes::role);
            if (total == reply.bytesByRole.end())
                total = reply.bytesByRole.insert(total, {content.role});
            if (layout.edits && content.replicas.empty())
                total->bytes = checkedAdd(total->bytes, bytesOf(content.dtype, elementsOf(tensor.shape)));
            for (const Replica& replica : content.replicas)
                for (const Part& part : replica)
                    total->bytes = checkedAdd(total->bytes, counter.add(part, content.dtype));
        }
    }
    for (const File& file : layout.files) {
        if (layout.edits && file.isBorrowed)
            continue;
        reply.storedBytes += file.stamp.size;
        reply.fileCount += file.status != FileStatus::Missing ? 1 : 0;
    }
    // What edits replace is still in the files, and would pass for waste.
    if (layout.edits)
        return;
    reply.paddingBytes = counter.slack(Record::Slack::Padding);
    reply.unusedBytes = counter.slack(Record::Slack::Unused) + counter.slack(Record::Slack::Duplicate);
}

} // namespace

TensorInfo infoOf(const Tensor& tensor) {
    TensorInfo info{tensor.name, nameOf(tensor.kind), tensor.shape, tensor.aliases, tensor.group};
    for (const Content& content : tensor.contents) {
        RoleInfo& role = info.roles.emplace_back(RoleInfo{content.role, std::string(nameOf(content.dtype)),
                                                          bytesOf(content.dtype, elementsOf(tensor.shape)),
                                                          std::ssize(content.replicas)});
        if (const Quantization* quantization = quantizationOf(content)) {
            role = {content.role, quantization->name};
            forEachStoredInput({tensor, content}, [&](const Values& input) {
                role.bytes += bytesOf(input.content.dtype, elementsOf(input.tensor.shape));
            });
        }
    }
    info.source = tensor.bestWeights() ? tensor.bestWeights()->role : "";
    return info;
}

InspectReply handle(const InspectRequest& request, Context& context) {
    const std::shared_ptr<const Layout> stored = context.open(request.checkpoint);
    const std::shared_ptr<const Layout> layout = shownLayoutOf(stored);
    const TrainingState& state = layout->state;
    InspectReply reply{.path = layout->location().string(),
                       .format = layout->format,
                       .flavour = layout->flavour,
                       .producer = layout->producer,
                       .step = state.step,
                       .topology = layout->topology,
                       .whole = layout->whole(),
                       .tensorCount = std::ssize(layout->tensors),
                       .lossScale = state.lossScale,
                       .findings = layout->findings,
                       .family = layout->model && layout->model->spec ? layout->model->family->name : ""};
    for (const Tensor& tensor : layout->tensors)
        if (tensor.kind != TensorKind::Buffer && tensor.kind != TensorKind::Nameless)
            reply.parameters = checkedAdd(reply.parameters, elementsOf(tensor.shape));
    countBytes(*stored, reply);
    for (const ParameterGroup& group : state.groups) {
        GroupInfo& info = reply.groups.emplace_back(
            GroupInfo{std::ssize(group.members), 0, group.step, py::describe(group.hyperparameters)});
        for (const std::size_t member : group.members)
            info.elements = checkedAdd(info.elements, elementsOf(layout->tensors[member].shape));
    }
    py::Items items = state.other.items();
    for (const auto& [key, value] :
         {std::pair("loss_scaler", state.lossScaler), std::pair("lr_scheduler", state.scheduler)})
        if (!value.isNone())
            items.emplace(items.begin(), key, value);
    if (!state.moduleExtras.empty())
        items.emplace_back("module", py::makeDict(state.moduleExtras));
    reply.state = py::describe(py::makeDict(std::move(items)));
    const Index first = std::clamp<Index>(request.firstTensor, 0, reply.tensorCount);
    const Index count =
        std::clamp<Index>(request.tensorLimit.value_or(reply.tensorCount), 0, reply.tensorCount - first);
    for (Index index = first; index < first + count; ++index) {
        TensorInfo& info = reply.tensors.emplace_back(infoOf(layout->tensors[index]));
        info.edited = layout->edits && layout->edits->tensors.contains(info.name);
    }
    reply.edits = layout->history;
    if (layout->edits)
        reply.changes = layout->edits->changes;
    return reply;
}

RuleTemplateReply handle(const RuleTemplateRequest& request, Context& context) {
    const std::shared_ptr<const Layout> layout = context.open(request.checkpoint);
    const RuleTemplate rules = ruleTemplateOf(*layout, layout->rules);
    return {rules.text, rules.unknown.empty()};
}

} // namespace shardscope
