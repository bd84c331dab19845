#include "engine/training/collectives/mpi_exchange.h"

#include "engine/training/collectives/ring.h"

#include <ATen/ops/from_blob.h>

#include <numeric>

namespace shardscope::training {
namespace {

/// Collectives up to the size of a segment are left to MPI, which has fewer hops.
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

int countOf(const at::Tensor& tensor) {
    return static_cast<int>(tensor.numel());
}

/// Sends come first. Open MPI's collectives post their receives first, and over TCP the leave to send one way then
/// queues behind the data that goes the other, so that a link carries only one direction at a time.
void transferMessages(MPI_Comm group, const Ring::Messages& sends, const Ring::Messages& receives) {
    std::vector<MPI_Request> requests;
    requests.reserve(sends.size() + receives.size());
    const auto post = [&](auto start, const Ring::Messages& messages) {
        for (const auto& [tensor, peer] : messages)
            checkMpi(start(tensor.data_ptr(), countOf(tensor), typeAndSum(tensor).first, peer, 0, group,
                           &requests.emplace_back()));
    };
    post(MPI_Isend, sends);
    post(MPI_Irecv, receives);
    checkMpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
}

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
    const at::Tensor& buffer = collective.buffer;
    const auto [type, sum] = typeAndSum(buffer);
    const bool isSmall = static_cast<Index>(buffer.nbytes()) <= segmentBytes;
    if (isSmall && collective.kind == CollectiveKind::AllReduce)
        return checkMpi(MPI_Allreduce(MPI_IN_PLACE, buffer.data_ptr(), countOf(buffer), type, sum, group));
    if (isSmall && collective.kind == CollectiveKind::AllGather) {
        const Parts parts(collective.counts);
        return checkMpi(MPI_Allgatherv(MPI_IN_PLACE, 0, type, buffer.data_ptr(), parts.counts.data(),
                                       parts.starts.data(), type, group));
    }
    Ring ring{.segmentBytes = segmentBytes, .transfer = std::bind_front(transferMessages, group)};
    checkMpi(MPI_Comm_rank(group, &ring.rank));
    checkMpi(MPI_Comm_size(group, &ring.size));
    ring.run(collective);
}

} // namespace shardscope::training
