#include "engine/edits/replica_sum.h"

#include "engine/layout/expression.h"

#include <set>

namespace shardscope {
namespace {

class ReplicaSum : public Expression {
public:
    explicit ReplicaSum(bool isMean) : m_isMean(isMean) {}

    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const override {
        if (values.content.replicas.size() < 2)
            reader.read({values.tensor, values.content, 0}, slice, range, as, out);
        else if (values.content.dtype == DType::F64)
            add<double>(values, reader, slice, range, as, out);
        else
            add<float>(values, reader, slice, range, as, out);
    }

    std::vector<Values> inputs(const Values& values) const override {
        std::vector<Values> replicas;
        for (std::size_t replica = 0; replica < values.content.replicas.size(); ++replica)
            replicas.push_back({values.tensor, values.content, replica});
        return replicas;
    }

private:
    /// Adds in order and in the stored precision, as DeepSpeed's converter does.
    template <class Real>
    void add(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
             std::byte* out) const {
        constexpr DType real = sizeof(Real) == 8 ? DType::F64 : DType::F32;
        const std::size_t replicas = values.content.replicas.size();
        const auto readReplica = [&](std::size_t replica, std::vector<Real>& into) {
            into.resize(range.size());
            reader.read({values.tensor, values.content, replica}, slice, range, real,
                        reinterpret_cast<std::byte*>(into.data()));
        };
        std::vector<Real> first;
        std::vector<Real> next;
        readReplica(0, first);
        std::vector<Real> sum = first;
        std::vector<bool> differs(sum.size());
        for (std::size_t replica = 1; replica < replicas; ++replica) {
            readReplica(replica, next);
            for (std::size_t i = 0; i < sum.size(); ++i) {
                sum[i] = next[i] == 0 ? sum[i] : sum[i] + next[i]; // This keeps the sign of a zero.
                differs[i] = differs[i] || next[i] != first[i];
            }
        }
        // Equal values are kept, because (a + a + a) / 3 need not be a.
        for (std::size_t i = 0; m_isMean && i < sum.size(); ++i)
            sum[i] = differs[i] ? sum[i] / static_cast<Real>(replicas) : first[i];
        convertElements(real, reinterpret_cast<const std::byte*>(sum.data()), as, out, range.size());
    }

    bool m_isMean;
};

} // namespace

void sumReplicas(Content& content) {
    content.combine = Combine::Computed;
    content.expression = std::make_shared<const ReplicaSum>(false);
}

void averageReplicas(Content& content) {
    content.combine = Combine::Computed;
    content.expression = std::make_shared<const ReplicaSum>(true);
}

Layout withAveragedReplicas(Layout layout, const std::vector<Finding>& differences) {
    std::set<std::pair<std::string, std::string>> differing;
    for (const Finding& finding : differences)
        differing.emplace(finding.tensors.front(), finding.role);
    for (Tensor& tensor : layout.tensors) {
        for (Content& content : tensor.contents) {
            if (!differing.contains({tensor.name, content.role}) || content.replicas.size() < 2)
                continue;
            if (!isFloating(content.dtype))
                refuse("the copies of {} are {}, which has no mean; give --replicas first", tensor.name,
                       nameOf(content.dtype));
            averageReplicas(content);
        }
    }
    return layout;
}

} // namespace shardscope
