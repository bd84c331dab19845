#include "engine/edits/tensor_list.h"

#include "engine/edits/rearrange.h"

namespace shardscope {
namespace {

Shape withLeading(Index first, Shape shape) {
    shape.insert(shape.begin(), first);
    return shape;
}

/// The stored bytes stay where they are, and only what they stand for moves.
Part movedInto(const Box& box, Part part) {
    Slice slice{withLeading(1, part.slice->shape)};
    for (const Block& block : part.slice->blocks) {
        Shape offset = withLeading(0, block.box.offset);
        std::ranges::transform(offset, box.offset, offset.begin(), std::plus());
        slice.blocks.push_back({withLeading(0, block.local), {std::move(offset), withLeading(1, block.box.size)}});
    }
    if (const Shape strides = part.placement.strides(); !strides.empty()) {
        Address start;
        part.placement.forEachPiece([&](const Piece& piece) { start = piece.address; });
        part.placement = Placement::single(elementsOf(slice.shape), start, withLeading(0, strides));
    }
    part.slice = std::make_shared<const Slice>(std::move(slice));
    return part;
}

/// Computed matrices have no parts that could move. Their boxes follow each other, and so can their values.
std::optional<Tensor> withComputedMatrices(Tensor stack, const std::vector<std::pair<const Tensor*, Box>>& matrices) {
    std::vector<Operand> parts;
    for (const auto& [matrix, box] : matrices) {
        if (!matrix || withLeading(1, matrix->shape) != box.size || matrix->contents.size() != 1 ||
            matrix->contents.front().dtype != stack.contents.front().dtype)
            return std::nullopt;
        parts.emplace_back(*matrix, matrix->contents.front());
    }
    stack.contents = {reshaped(concatenated(parts, 0), stack.shape).content()};
    return stack;
}

} // namespace

void keepTensors(Layout& layout, const std::vector<std::size_t>& positions) {
    const std::size_t gone = layout.tensors.size();
    std::vector<std::size_t> moved(layout.tensors.size(), gone);
    std::vector<Tensor> kept;
    for (const std::size_t position : positions) {
        moved[position] = kept.size();
        kept.push_back(std::move(layout.tensors[position]));
    }
    layout.tensors = std::move(kept);
    for (ParameterGroup& group : layout.state.groups) {
        for (std::size_t& member : group.members)
            member = moved[member];
        std::erase(group.members, gone);
    }
}

void setGroups(Layout& layout, std::vector<ParameterGroup> groups) {
    for (Tensor& tensor : layout.tensors) {
        tensor.group.reset();
        if (tensor.kind == TensorKind::Trainable)
            tensor.kind = TensorKind::Frozen;
    }
    for (int group = 0; group < std::ssize(groups); ++group) {
        for (const std::size_t member : groups[group].members) {
            layout.tensors[member].group = group;
            layout.tensors[member].kind = TensorKind::Trainable;
        }
    }
    layout.state.groups = std::move(groups);
    layout.state.groupEvidence = GroupEvidence::Order;
}

void attachStates(Layout& layout, const std::map<std::size_t, std::size_t>& parameterOfState) {
    std::vector<ParameterGroup> groups = layout.state.groups;
    for (ParameterGroup& group : groups) {
        for (std::size_t& member : group.members) {
            const Tensor& state = layout.tensors[member];
            member = parameterOfState.at(member);
            std::ranges::copy(state.contents, std::back_inserter(layout.tensors[member].contents));
            layout.tensors[member].scalars = state.scalars;
        }
    }
    setGroups(layout, std::move(groups));
    std::vector<std::size_t> kept;
    for (std::size_t position = 0; position < layout.tensors.size(); ++position)
        if (!parameterOfState.contains(position))
            kept.push_back(position);
    keepTensors(layout, kept);
    std::erase_if(layout.findings, [](const Finding& finding) { return finding.code == "nameless_state"; });
}

void addTiedCopy(Tensor& tensor, const Tensor& copy) {
    const Content* ours = tensor.find(role::weight);
    const Content* theirs = copy.find(role::weight);
    if (!ours || !theirs || copy.group || tensor.shape != copy.shape || ours->dtype != theirs->dtype)
        refuse("{} should be tied to {}, and is a parameter of its own", copy.name, tensor.name);
    std::ranges::copy(theirs->replicas, std::back_inserter(tensor.content(role::weight, ours->dtype).replicas));
    tensor.aliases.push_back(copy.name);
}

void markRedundant(Layout& layout, const Content& content) {
    for (const Replica& replica : content.replicas)
        for (const Part& part : replica)
            part.placement.forEachPiece([&](const Piece& piece) {
                if (piece.address.record >= 0)
                    layout.files[piece.address.file].records[piece.address.record].slack = Record::Slack::Duplicate;
            });
}

std::optional<Tensor> stackMatrices(const std::string& name, const Shape& shape,
                                    const std::vector<std::pair<const Tensor*, Box>>& matrices) {
    const Tensor* first = matrices.front().first;
    if (!first)
        return std::nullopt;
    Tensor stack = *first;
    stack.name = name;
    stack.shape = shape;
    stack.split = nullptr;
    if (stack.contents.size() == 1 && stack.contents.front().replicas.empty())
        return withComputedMatrices(std::move(stack), matrices);
    for (Content& content : stack.contents)
        std::ranges::fill(content.replicas, Replica());
    for (const auto& [matrix, box] : matrices) {
        if (!matrix || withLeading(1, matrix->shape) != box.size || matrix->contents.size() != stack.contents.size())
            return std::nullopt;
        for (Content& content : stack.contents) {
            const Content* own = matrix->find(content.role);
            if (!own || own->expression || own->dtype != content.dtype ||
                own->replicas.size() != content.replicas.size())
                return std::nullopt;
            for (std::size_t replica = 0; replica < own->replicas.size(); ++replica)
                for (const Part& part : own->replicas[replica])
                    content.replicas[replica].push_back(movedInto(box, part));
        }
    }
    return stack;
}

} // namespace shardscope
