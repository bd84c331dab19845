#include "engine/training/collectives/mpi_exchange.h"

#include <ATen/ops/from_blob.h>

#include <numeric>

namespace shardscope::training {
namespace {

/// A sum's segment is added while it is in the cache. Collectives up to this size are left to MPI, which has fewer
/// hops.
constexpr Index segmentBytes = 512 << 10;

/// MPI has no 16-bit floats.
template <at::ScalarType Type>
MPI_Op halfSum() {
    static const MPI_Op sum = [] {
        MPI_Op made = MPI_OP_NULL;
        checkMpi(MPI_Op_create(
            [](void* from, void* to, int* count, MPI_Datatype*) {
                at::from_blob(to, {*count}, Type).add_(at::from_blob(from, {*count}, Type));
            },
            1, &made));
        return made;
    }();
    return sum;
}

std::pair<MPI_Datatype, MPI_Op> typeAndSum(const at::Tensor& tensor) {
    switch (tensor.scalar_type()) {
    case at::kFloat:
        return {MPI_FLOAT, MPI_SUM};
    case at::kDouble:
        return {MPI_DOUBLE, MPI_SUM};
    case at::kHalf:
        return {MPI_UINT16_T, halfSum<at::kHalf>()};
    case at::kBFloat16:
        return {MPI_UINT16_T, halfSum<at::kBFloat16>()};
    case at::kLong:
        return {MPI_INT64_T, MPI_SUM};
    case at::kByte:
        return {MPI_UINT8_T, MPI_SUM};
    default:
        refuse("tensors of type {} cannot be sent", c10::toString(tensor.scalar_type()));
    }
}

struct Parts {
    explicit Parts(const std::vector<Index>& elements)
        : counts(elements.begin(), elements.end()), starts(elements.size()) {
        std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    }
    std::vector<int> counts;
    std::vector<int> starts;
};

class Ranks {
public:
    explicit Ranks(MPI_Comm group) : m_group(group) {
        checkMpi(MPI_Comm_rank(group, &m_rank));
        checkMpi(MPI_Comm_size(group, &m_size));
    }

    void allReduce(const at::Tensor& buffer) const {
        if (isSmall(buffer)) {
            const auto [type, sum] = typeAndSum(buffer);
            return checkMpi(MPI_Allreduce(MPI_IN_PLACE, buffer.data_ptr(), countOf(buffer), type, sum, m_group));
        }
        std::vector<Index> counts(m_size, buffer.numel() / m_size);
        counts.back() += buffer.numel() % m_size;
        reduceScatter(buffer, counts);
        allGather(buffer, counts);
    }

    /// Each part goes once around the ring and ends at its owner. MPI_Reduce_scatter would first copy the buffer.
    void reduceScatter(const at::Tensor& buffer, const std::vector<Index>& counts) const {
        const std::vector<at::Tensor> parts = buffer.split_with_sizes(counts);
        const Index segment = segmentBytes / buffer.element_size();
        const Index longest = std::ranges::max(counts);
        const at::Tensor scratch = buffer.new_empty({std::min(segment, longest)});
        for (Index begin = 0; begin < longest; begin += segment) {
            for (int hop = 1; hop < m_size; ++hop) {
                const at::Tensor sum = parts[neighbour(-hop - 1)].slice(0, begin, begin + segment);
                const at::Tensor arrived = scratch.narrow(0, 0, sum.numel());
                passOn(parts[neighbour(-hop)].slice(0, begin, begin + segment), arrived);
                sum.add_(arrived);
            }
        }
    }

    void allGather(const at::Tensor& buffer, const std::vector<Index>& counts) const {
        if (isSmall(buffer)) {
            const Parts parts(counts);
            const MPI_Datatype type = typeAndSum(buffer).first;
            return checkMpi(MPI_Allgatherv(MPI_IN_PLACE, 0, type, buffer.data_ptr(), parts.counts.data(),
                                           parts.starts.data(), type, m_group));
        }
        const std::vector<at::Tensor> parts = buffer.split_with_sizes(counts);
        for (int hop = 0; hop + 1 < m_size; ++hop)
            passOn(parts[neighbour(-hop)], parts[neighbour(-hop - 1)]);
    }

    void allToAll(const Collective& collective) const {
        const std::vector<at::Tensor> sent = collective.buffer.split_with_sizes(collective.counts);
        const std::vector<at::Tensor> received = collective.output.split_with_sizes(collective.outputCounts);
        std::vector<Message> sends;
        std::vector<Message> receives;
        for (int distance = 1; distance <= m_size; ++distance) {
            sends.emplace_back(sent[neighbour(distance)], neighbour(distance));
            receives.emplace_back(received[neighbour(-distance)], neighbour(-distance));
        }
        transfer(sends, receives);
    }

private:
    /// A tensor, and the rank at its other end.
    using Message = std::pair<at::Tensor, int>;

    static int countOf(const at::Tensor& tensor) { return static_cast<int>(tensor.numel()); }
    static bool isSmall(const at::Tensor& tensor) { return static_cast<Index>(tensor.nbytes()) <= segmentBytes; }
    int neighbour(int distance) const { return (m_rank + distance + m_size) % m_size; }

    void passOn(const at::Tensor& sent, const at::Tensor& received) const {
        transfer({{sent, neighbour(1)}}, {{received, neighbour(-1)}});
    }

    /// Sends come first. Open MPI's collectives post their receives first, and over TCP the leave to send one way then
    /// queues behind the data that goes the other, so that a link carries only one direction at a time.
    void transfer(const std::vector<Message>& sends, const std::vector<Message>& receives) const {
        std::vector<MPI_Request> requests;
        requests.reserve(sends.size() + receives.size());
        const auto post = [&](auto start, const std::vector<Message>& messages) {
            for (const auto& [tensor, peer] : messages)
                if (tensor.numel() > 0)
                    checkMpi(start(tensor.data_ptr(), countOf(tensor), typeAndSum(tensor).first, peer, 0, m_group,
                                   &requests.emplace_back()));
        };
        post(MPI_Isend, sends);
        post(MPI_Irecv, receives);
        checkMpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
    }

    MPI_Comm m_group;
    int m_rank = 0;
    int m_size = 1;
};

} // namespace

void checkMpi(int status) {
    if (status == MPI_SUCCESS)
        return;
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(status, text, &length);
    fail("MPI failed: {}", std::string_view(text, length));
}

void exchange(MPI_Comm group, const Collective& collective) {
    const Ranks ranks(group);
    switch (collective.kind) {
    case CollectiveKind::AllReduce:
        return ranks.allReduce(collective.buffer);
    case CollectiveKind::ReduceScatter:
        return ranks.reduceScatter(collective.buffer, collective.counts);
    case CollectiveKind::AllGather:
        return ranks.allGather(collective.buffer, collective.counts);
    case CollectiveKind::AllToAll:
        return ranks.allToAll(collective);
    }
}

} // namespace shardscope::training
