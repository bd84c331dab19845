#include "engine/formats/megatron/dist_optimizer.h"

#include "engine/formats/megatron/stages.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::megatron {
namespace {

/// Each chunk takes layers until its buffer is full, so no arg about the pipeline has to be recorded or understood.
std::vector<ModelChunk> chunksBySize(const RankContents& contents, const Degrees& degrees,
                                     const std::map<int, std::vector<FlatBuffer>>& dense) {
    const auto sizeOf = [&](const ModelChunk& chunk) {
        return alignedSizeOf(parametersOf(contents.heldBy({}, chunk), degrees, false));
    };
    const std::size_t count = dense.at(0).size() * degrees.pp;
    std::vector<Index> sizes;
    for (Index layer = 0; sizes.size() < count;) {
        const std::vector<FlatBuffer>& ofStage = dense.at(static_cast<int>(sizes.size() % degrees.pp) * degrees.tp);
        if (ofStage.size() != dense.at(0).size())
            refuse("the pipeline's stages have different numbers of buffers");
        const Index first = layer;
        const bool isLast = sizes.size() + 1 == count;
        Index filled = sizeOf({{}, sizes.empty(), isLast});
        for (; layer < contents.layers() && (isLast || filled < ofStage[sizes.size() / degrees.pp].size); ++layer)
            filled += sizeOf({{layer, layer + 1}});
        sizes.push_back(layer - first);
    }
    return chunksOfSizes(sizes);
}

} // namespace

py::Value objectIn(const dcp::Entry& entry) {
    const py::Value list = entry.value();
    return list.isSequence() && list.truth() ? list.elements().front() : py::Value();
}

void markRecordsOf(LayoutBuilder& builder, const dcp::Entry& entry, Record::Slack slack) {
    for (const dcp::Chunk& chunk : entry.chunks)
        for (std::int32_t record = 0; record < chunk.records && !chunk.root.isNone(); ++record)
            if (Record& own = builder.layout.files[chunk.file].records[chunk.firstRecord + record];
                own.slack == Record::Slack::Unused)
                own.slack = slack;
}

bool NamelessState::take(const dcp::Entry& entry) {
    static const RE2 ofRank(R"((?:chained_(\d{1,6})\.)?optimizer\.distributed\.dp_group_idx_(\d{1,6})\.(.*))");
    static const RE2 ofBucket(R"(gbuf_idx_(\d{1,6})\.dtype_.*\.bucket_idx_(\d{1,6})\.(\w+))");
    std::string chained, rest, key;
    int rank = 0, buffer = 0, bucket = 0;
    if (!RE2::FullMatch(entry.key, ofRank, &chained, &rank, &rest))
        return false;
    Optimizer& optimizer = m_optimizers[static_cast<int>(parseIndex(chained).value_or(0))];
    SavedRank& saved = optimizer.ranks[rank];
    // Some chunks hold nothing but the gaps between parameters.
    markRecordsOf(m_builder, entry, Record::Slack::Padding);
    if (entry.dtype && RE2::FullMatch(rest, ofBucket, &buffer, &bucket, &key) && key != "step")
        saved.buffers[buffer][bucket][roleOfState(key)] = &entry;
    else if (rest.starts_with("param_state/"))
        saved.gathered = &entry;
    else if (key = rest.substr(0, rest.find('/')); !entry.dtype && optimizer.stateDict[key].isNone())
        optimizer.stateDict = optimizer.stateDict.with(key, objectIn(entry));
    return true;
}

bool NamelessState::isOfExperts(int number) const {
    const py::Value& groups = m_optimizers.at(number).stateDict["optimizer"]["param_groups"];
    return groups.isSequence() && groups.truth() ? groups.elements().front()["is_expert_parallel"].truth() : number > 0;
}

Index NamelessState::ranks(bool ofExperts) const {
    Index count = 0;
    for (const auto& [number, optimizer] : m_optimizers)
        if (isOfExperts(number) == ofExperts)
            count = std::max<Index>(count, optimizer.ranks.rbegin()->first + 1);
    return count;
}

py::List NamelessState::optimizers() const {
    py::List stateDicts;
    for (const auto& [number, optimizer] : m_optimizers)
        stateDicts.push_back(optimizer.stateDict);
    return stateDicts;
}

FlatBuffer NamelessState::bufferOf(const std::map<int, Bucket>& buckets) const {
    FlatBuffer buffer;
    for (const auto& [number, bucket] : buckets) {
        const Shape& shape = bucket.begin()->second->shape;
        for (const auto& [role, entry] : bucket) {
            FlatBuffer::State& state = buffer.byRole.try_emplace(role, FlatBuffer::State{*entry->dtype}).first->second;
            if (shape.size() != 1 || entry->shape != shape || state.dtype != entry->dtype)
                refuse("{} is not a flat buffer like the others", entry->key);
            for (const dcp::Chunk& chunk : entry->chunks) {
                const Placement placement = dcp::placementOf(m_builder, chunk);
                if (!placement.strides().empty())
                    refuse("a chunk of {} is not contiguous", entry->key);
                const Index first = checkedAdd(buffer.size, chunk.box.offset.front());
                placement.forEachPiece([&](const Piece& piece) {
                    state.pieces.push_back({{first, checkedAdd(first, piece.range.size())}, piece.address});
                });
            }
        }
        buffer.size = checkedAdd(buffer.size, buffer.buckets.emplace_back(shape.front()));
    }
    for (auto& [role, state] : buffer.byRole)
        std::ranges::sort(state.pieces, {}, [](const Piece& piece) { return piece.range.begin; });
    return buffer;
}

NamelessState::BuffersByRank NamelessState::buffers(bool ofExperts) const {
    BuffersByRank byRank;
    for (const auto& [number, optimizer] : m_optimizers) {
        if (isOfExperts(number) != ofExperts)
            continue;
        for (const auto& [rank, saved] : optimizer.ranks) {
            std::vector<FlatBuffer>& own = byRank[rank];
            for (const auto& [index, buckets] : saved.buffers)
                own.push_back(bufferOf(buckets));
            if (const dcp::Entry* entry = saved.gathered; entry && !objectIn(*entry).isNone())
                std::ranges::move(
                    gatheredBuffersIn(objectIn(*entry), entry->chunks.front().file, entry->chunks.front().firstRecord),
                    std::back_inserter(own));
        }
    }
    return byRank;
}

void NamelessState::attachAs(const LayerImpl& impl, const Degrees& degrees, const BuffersByRank& dense,
                             const BuffersByRank& experts) {
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : m_builder.tensors.all())
        tensors.push_back(&tensor);
    const RankContents contents(tensors, degrees, impl, m_builder.options.rules);
    const std::vector<ModelChunk> chunks = chunksBySize(contents, degrees, dense);
    const Layout& layout = m_builder.layout;
    StatePlacer placer(m_builder);
    for (const bool ofExperts : {false, true}) {
        const BuffersByRank& saved = ofExperts ? experts : dense;
        const int inStage = ofExperts ? degrees.expertTp * degrees.ep : degrees.tp;
        if (!saved.empty() && saved.rbegin()->first >= inStage * degrees.pp)
            refuse("more ranks have saved buffers than the run has");
        for (int number = 0; number < inStage * degrees.pp; ++number) {
            const Rank rank = Rank::at(degrees, number / inStage, number % inStage);
            const auto found = saved.find(number);
            std::span<const FlatBuffer> left = found == saved.end() ? std::span<const FlatBuffer>() : found->second;
            for (std::size_t chunk = rank.pp; chunk < chunks.size(); chunk += degrees.pp) {
                const std::vector<Held> parameters =
                    parametersOf(contents.heldBy(rank, chunks[chunk]), degrees, ofExperts);
                if (!parameters.empty())
                    left = placer.place(parameters, left,
                                        bucketLimitOf(layout.state.other["args"], layout.topology.dp, chunks[chunk]));
            }
            requireAllPlaced(left);
        }
    }
    placer.commit();
}

void NamelessState::attach(Details& details) try {
    if (m_optimizers.empty())
        return;
    const Degrees& degrees = details.degrees;
    const BuffersByRank dense = buffers(false);
    const BuffersByRank experts = buffers(true);
    if (std::ssize(dense) != Index{degrees.tp} * degrees.pp || dense.rbegin()->first + 1 != std::ssize(dense) ||
        dense.at(0).empty())
        refuse("{} saved buffers, and the run has {} model-parallel ones", counted(std::ssize(dense), "rank"),
               Index{degrees.tp} * degrees.pp);
    // The order of the parameters follows from the run's layers. What the args say of those is tried first.
    std::vector<LayerImpl> candidates{
        {true, true}, {true, false}, LayerImpl::local(), {true, true, true}, {true, false, true}};
    if (details.impl)
        candidates.insert(candidates.begin(), *details.impl);
    std::string reason;
    for (const LayerImpl& impl : candidates) {
        try {
            attachAs(impl, degrees, dense, experts);
            details.impl = impl;
            return;
        } catch (const Error& error) {
            reason = reason.empty() ? error.what() : reason;
        }
    }
    reportUnreadState(m_builder, reason);
} catch (const Error& error) {
    reportUnreadState(m_builder, error.what());
}

} // namespace shardscope::megatron
