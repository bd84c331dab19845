#include "engine/training/gradient_reducer.h"

#include <ATen/ops/constant_pad_nd.h>

namespace shardscope::training {

GradientReducer::GradientReducer(ModelState& state)
    : m_state(state), m_stage(state.config.zero.stage), m_bucketOf(state.parameters.size()) {
    for (const FlatGroup& group : state.groups)
        formBuckets(group, std::min(state.config.zero.reduceBucketSize, maxCollectiveElements / 2));
    // Gradients come in about the reverse of the model's order, so a bucket is full when its first member's arrives.
    std::ranges::sort(m_buckets, std::greater(), [](const Bucket& bucket) { return bucket.members.back()->index; });
    for (std::size_t bucket = 0; bucket < m_buckets.size(); ++bucket)
        for (const Parameter* parameter : m_buckets[bucket].members) {
            m_bucketOf[parameter->index] = bucket;
            takeGradients(parameter->tensor, [this, parameter](const at::Tensor& given) { take(*parameter, given); });
        }
}

GradientReducer::~GradientReducer() {
    for (const Parameter& parameter : m_state.parameters)
        takeGradients(parameter.tensor, nullptr);
}

void GradientReducer::formBuckets(const FlatGroup& group, Index limit) {
    Index filled = 0;
    Index end = m_stage == 3 ? group.shardSize : group.size;
    for (auto member = group.members.rbegin(); member != group.members.rend(); ++member) {
        Parameter* parameter = *member;
        if (member == group.members.rbegin() || filled + parameter->size > limit) {
            m_buckets.push_back({.group = &group, .range = {end, end}});
            filled = 0;
        }
        filled += parameter->size;
        m_buckets.back().members.push_back(parameter);
        m_buckets.back().range.begin = end = parameter->offset;
    }
}

void GradientReducer::begin(bool first, const std::function<bool(const FlatGroup&)>& reduces) {
    m_first = first;
    m_active = true;
    m_sent = m_received = 0;
    m_arrived.assign(m_state.parameters.size(), false);
    for (Bucket& bucket : m_buckets) {
        bucket.reduces = m_stage >= 2 || reduces(*bucket.group);
        bucket.missing = bucket.members.size();
    }
}

at::Tensor GradientReducer::slotOf(Bucket& bucket, const Parameter& parameter) {
    const FlatGroup& group = *bucket.group;
    if (m_stage < 2)
        return parameter.inFull(group.gradients);
    const Index rows = m_stage == 3 ? group.replicas.size() : 1;
    if (!bucket.buffer.defined()) {
        bucket.buffer = group.gradientShard.new_empty({rows * bucket.range.size()});
        m_peakBytes = std::max(m_peakBytes, m_bytes += static_cast<Index>(bucket.buffer.nbytes()));
    }
    return bucket.buffer.view({rows, bucket.range.size()})
        .narrow(1, parameter.offset - bucket.range.begin, ceilDiv(parameter.size, rows));
}

void GradientReducer::take(const Parameter& parameter, const at::Tensor& gradient) {
    if (!m_active)
        refuse("{} got a gradient outside the engine's backward pass; give the loss to the engine, in place of calling "
               "its backward()",
               parameter.name);
    if (m_arrived[parameter.index])
        refuse("{} got a second gradient in one backward pass. With reentrant activation checkpointing, a parameter "
               "can be used in only one call of one block; in Python, give use_reentrant=False",
               parameter.name);
    m_arrived[parameter.index] = true;
    Bucket& bucket = m_buckets[m_bucketOf[parameter.index]];
    const at::Tensor slot = slotOf(bucket, parameter);
    at::Tensor values = (gradient.is_sparse() ? gradient.to_dense() : gradient).reshape(-1);
    if (slot.numel() > values.numel())
        values = at::constant_pad_nd(values, {0, slot.numel() - values.numel()});
    values = values.view(slot.sizes());
    m_first || m_stage >= 2 ? slot.copy_(values) : slot.add_(values);
    --bucket.missing;
    while (m_sent < m_buckets.size() && m_buckets[m_sent].missing == 0)
        send(m_buckets[m_sent]);
}

void GradientReducer::send(Bucket& bucket) {
    // One bucket travels while the next one fills. Buckets of stages 0 and 1 take no memory, and may queue.
    if (m_stage >= 2)
        receiveUpTo(m_sent);
    ++m_sent;
    if (!bucket.reduces)
        return;
    const FlatGroup& group = *bucket.group;
    Collective collective{m_stage == 0 ? Collective::Kind::AllReduce : Collective::Kind::ReduceScatter,
                          m_stage >= 2 ? bucket.buffer
                                       : group.gradients.narrow(0, bucket.range.begin, bucket.range.size())};
    if (m_stage > 0)
        collective.counts = m_stage == 3 ? std::vector<Index>(group.replicas.size(), bucket.range.size())
                                         : group.countsIn(bucket.range);
    if (m_state.config.zero.overlapComm && m_sent < m_buckets.size() && group.replicas.size() > 1) {
        bucket.pending = group.replicas.start(std::move(collective), Purpose::Training);
    } else {
        receiveUpTo(m_sent - 1);
        group.replicas.run(std::move(collective), Purpose::Training);
        receiveUpTo(m_sent);
    }
}

void GradientReducer::receiveUpTo(std::size_t end) {
    for (; m_received < end; ++m_received) {
        Bucket& bucket = m_buckets[m_received];
        bucket.pending.wait();
        if (m_stage < 2)
            continue;
        const FlatGroup& group = *bucket.group;
        const at::Tensor buffer = std::exchange(bucket.buffer, at::Tensor());
        m_bytes -= static_cast<Index>(buffer.nbytes());
        const Index rank = group.replicas.rank();
        const Index shardBegin = m_stage == 3 ? 0 : rank * group.shardSize;
        const Range own = intersect(bucket.range, {shardBegin, shardBegin + group.shardSize});
        if (own.empty())
            continue;
        const at::Tensor sums =
            buffer.narrow(0, m_stage == 3 ? rank * own.size() : own.begin - bucket.range.begin, own.size());
        const at::Tensor kept = group.gradientShard.narrow(0, own.begin - shardBegin, own.size());
        m_first ? kept.copy_(sums) : kept.add_(sums);
    }
}

void GradientReducer::finish() {
    const c10::NoGradGuard noGrad;
    while (m_sent < m_buckets.size()) {
        Bucket& bucket = m_buckets[m_sent];
        for (const Parameter* parameter : bucket.members)
            if (!m_arrived[parameter->index] && (m_first || m_stage >= 2))
                slotOf(bucket, *parameter).zero_();
        send(bucket);
    }
    receiveUpTo(m_sent);
    m_active = false;
}

} // namespace shardscope::training
