#include "engine/formats/megatron/flat_state.h"

#include "engine/formats/common/state_dict.h"
#include "engine/layout/tensor_reader.h"
#include "engine/support/text.h"

#include <cmath>
#include <numeric>

namespace shardscope::megatron {
namespace {

Index aligned(Index position) {
    return checkedMultiply(ceilDiv(position, 64), 64);
}

Placement placementWithin(const std::vector<Piece>& pieces, Range range) {
    std::vector<Piece> own;
    auto piece = std::ranges::partition_point(pieces, [&](const Piece& each) { return each.range.end <= range.begin; });
    for (; piece != pieces.end() && piece->range.begin < range.end; ++piece) {
        const Range common = intersect(piece->range, range);
        own.push_back({{common.begin - range.begin, common.end - range.begin}, piece->address});
        own.back().address.element += common.begin - piece->range.begin;
    }
    return Placement::listed(std::move(own));
}

/// Damage to a few values must not cost the state its names, as the doctor could then not find it. Nor must copies of a
/// weight that have drifted apart.
bool contradictsWeights(TensorReader& reader, const Tensor& tensor, const Content& master) try {
    const Content& weight = *tensor.find(role::weight);
    const Slice& slice = *master.replicas.front().front().slice;
    const Index count = std::min<Index>(elementsOf(slice.shape), 64);
    const auto sampleOf = [&](const Content& content, std::size_t replica) {
        std::vector<double> rounded(count);
        std::vector<double> values(count);
        reader.read({tensor, content, replica}, slice, {0, count}, weight.dtype,
                    reinterpret_cast<std::byte*>(rounded.data()));
        convertElements(weight.dtype, reinterpret_cast<std::byte*>(rounded.data()), DType::F64,
                        reinterpret_cast<std::byte*>(values.data()), count);
        return values;
    };
    const std::vector<double> masters = sampleOf(master, 0);
    for (std::size_t replica = 0; replica < weight.replicas.size(); ++replica) {
        const std::vector<double> weights = sampleOf(weight, replica);
        Index differing = 0;
        for (Index i = 0; i < count; ++i)
            differing += std::isfinite(masters[i] - weights[i]) && masters[i] != weights[i];
        if (2 * differing <= count)
            return false;
    }
    return true;
} catch (const Error&) {
    return false; // The file is reported as missing or damaged.
}

} // namespace

std::string roleOfState(const std::string& key) {
    return key == "param" || key == "fp32_param" ? std::string(role::master) : key;
}

std::vector<FlatBuffer> gatheredBuffersIn(const py::Value& saved, FileId file, std::int32_t firstRecord) {
    if (!saved["buckets_coalesced"].truth())
        refuse("it has the form of a release before 0.6, with a tensor for each bucket");
    std::vector<FlatBuffer> buffers;
    for (const auto& [number, byType] : saved.items()) {
        if (number.isString() || !byType.truth())
            continue;
        FlatBuffer& buffer = buffers.emplace_back();
        for (const auto& [key, value] : byType.items().front().second.items()) {
            if (!value.isTensor())
                continue;
            const py::TensorView& view = value.tensor();
            if (view.shape.size() != 1 || !view.contiguous() ||
                (!buffer.byRole.empty() && view.shape[0] != buffer.size))
                refuse("its {} is not a flat buffer like the others", key.string());
            buffer.size = view.shape.front();
            buffer.byRole[roleOfState(key.string())] = {
                view.dtype, {{{0, buffer.size}, {file, firstRecord + view.storage->record, view.offset}}}};
        }
    }
    return buffers;
}

std::vector<Held> parametersOf(std::vector<Held> held, const Degrees& degrees, bool ofExperts) {
    std::erase_if(held, [&](const Held& each) {
        return isBuffer(each.name) || (each.isExpert && degrees.separatesExperts()) != ofExperts;
    });
    return held;
}

Index alignedSizeOf(const std::vector<Held>& parameters) {
    Index size = 0;
    for (const Held& parameter : parameters)
        size = checkedAdd(size, aligned(elementsOf(parameter.slice->shape)));
    return size;
}

std::optional<Index> bucketLimitOf(const py::Value& args, int dataRanks, const ModelChunk& chunk) {
    if (!chunk.isFirst || !args["overlap_grad_reduce"].truth() ||
        args["overlap_param_gather_with_optimizer_step"].truth())
        return std::nullopt;
    return stepOf(args["ddp_bucket_size"]).value_or(Index{1'000'000} * std::max(dataRanks, 40));
}

std::vector<Index> bucketsOf(const std::vector<Held>& parameters, std::optional<Index> limit) {
    std::vector<Index> buckets;
    Index end = 0;
    for (auto parameter = parameters.rbegin(); parameter != parameters.rend(); ++parameter) {
        if (parameter->isShared && end > 0)
            buckets.push_back(aligned(std::exchange(end, 0)));
        end = checkedAdd(aligned(end), elementsOf(parameter->slice->shape));
        if (parameter->isShared || (limit && end >= *limit))
            buckets.push_back(std::exchange(end, 0));
    }
    if (end > 0)
        buckets.push_back(end);
    return buckets;
}

std::vector<Index> offsetsIn(const std::vector<Index>& buckets, const std::vector<Held>& parameters) {
    std::vector<Index> offsets(parameters.size());
    auto bucket = buckets.begin();
    Index base = 0;
    Index start = 0;
    for (std::size_t index = parameters.size(); index-- > 0;) {
        const Index end = checkedAdd(start, elementsOf(parameters[index].slice->shape));
        if (bucket == buckets.end() || end > *bucket)
            refuse("{} does not fit the buffer where the model has it", parameters[index].name);
        offsets[index] = base + start;
        start = aligned(end);
        if (start >= *bucket) {
            base += *bucket++;
            start = 0;
        }
    }
    if (bucket != buckets.end())
        refuse("a buffer holds more than the parameters of its rank");
    return offsets;
}

struct StatePlacer::Work {
    struct Placed {
        const Tensor* tensor;
        std::string role;
        DType dtype;
        Part part;
    };
    LayoutBuilder& builder;
    SourceFiles files{builder.layout};
    TensorReader reader{files};
    std::vector<Placed> placed;
};

StatePlacer::StatePlacer(LayoutBuilder& builder) : m_work(new Work{builder}) {}

StatePlacer::~StatePlacer() = default;

std::span<const FlatBuffer> StatePlacer::place(const std::vector<Held>& parameters, std::span<const FlatBuffer> buffers,
                                               std::optional<Index> bucketLimit) {
    if (buffers.empty())
        refuse("no buffer holds the state of {}", parameters.front().name);
    const FlatBuffer& buffer = buffers.front();
    const std::vector<Index> buckets = buffer.buckets.empty() ? bucketsOf(parameters, bucketLimit) : buffer.buckets;
    if (const Index needed = std::reduce(buckets.begin(), buckets.end()); needed != buffer.size)
        refuse("a buffer has {}, and its rank's parameters take {}", counted(buffer.size, "element"),
               formatCount(needed));
    const std::vector<Index> offsets = offsetsIn(buckets, parameters);
    // One parameter of each kind shows the order, and the first of the model, which lies last, that none was skipped.
    std::set<std::string> sampled;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
        const Held& parameter = parameters[index];
        const bool isSampled = sampled.insert(NumberedName::of(parameter.name).rest).second;
        const Range range{offsets[index], offsets[index] + elementsOf(parameter.slice->shape)};
        for (const auto& [role, state] : buffer.byRole)
            place(parameter, role, state.dtype, placementWithin(state.pieces, range), isSampled);
    }
    return buffers.subspan(1);
}

void StatePlacer::place(const Held& parameter, const std::string& role, DType dtype, Placement placement,
                        bool isSampled) {
    if (!isFloating(dtype) || bitsOf(dtype) < 16)
        refuse("its {} is stored as {}, as the precision-aware optimizer does", role, nameOf(dtype));
    Part part{parameter.slice, std::move(placement)};
    if (isSampled && role == role::master && isFloating(parameter.tensor->weightType()) &&
        parameter.tensor->find(role::weight) &&
        contradictsWeights(m_work->reader, *parameter.tensor, {role, dtype, {{part}}}))
        refuse("the masters that should be those of {} do not round to its weights", parameter.tensor->name);
    m_work->placed.push_back({parameter.tensor, role, dtype, std::move(part)});
}

void StatePlacer::commit() {
    // Masters come first, as in the other formats.
    std::ranges::stable_partition(m_work->placed, [](const Work::Placed& each) { return each.role == role::master; });
    for (auto& [tensor, role, dtype, part] : m_work->placed) {
        part.placement.forEachPiece([&](const Piece& piece) { m_work->builder.markPadded(piece.address); });
        addPart(*m_work->builder.tensors.find(tensor->name), role, dtype, std::move(part));
    }
}

void requireAllPlaced(std::span<const FlatBuffer> left) {
    if (!left.empty())
        refuse("a rank has more buffers than chunks of the model, as with FP8 parameters");
}

} // namespace shardscope::megatron
