#include "engine/edits/cast.h"
#include "engine/edits/replica_sum.h"
#include "engine/layout/expression.h"
#include "tests/fixtures/planting.h"

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

using Floats = std::vector<float>;

/// Gives one tensor of two rows, which has these replicas.
void plant(MemoryCheckpoint& checkpoint, const std::vector<Floats>& replicas) {
    std::vector<Replica> stored;
    for (const Floats& values : replicas) {
        checkpoint.add("w", {2, std::ssize(values) / 2}, role::weight, values);
        stored.push_back(checkpoint.layout.tensors.back().contents.back().replicas.front());
    }
    checkpoint.layout.tensors.back().contents.back().replicas = stored;
}

Floats valuesIn(const Layout& layout, const Values& values, const Box& box) {
    SourceFiles files(layout);
    Floats out(elementsOf(box.size));
    TensorReader(files).read(values, box, DType::F32, reinterpret_cast<std::byte*>(out.data()));
    return out;
}

} // namespace

class TestExpressions : public QObject {
    Q_OBJECT

private slots:
    void anEditLeavesItsSourceAndItsReplicasAsTheyWere() {
        MemoryCheckpoint checkpoint(3);
        plant(checkpoint, {{1, 2, 3, 4}, {3, 2, 1, 0}});
        const Layout edited = withAveragedReplicas(checkpoint.layout, {{.tensors = {"w"}, .role = "weight"}});
        const Tensor& before = checkpoint.layout.tensors.front();
        const Tensor& after = edited.tensors.front();
        const Box all = fullBox({2, 2});
        QCOMPARE(valuesIn(edited, {after, after.contents.front()}, all), (Floats{2, 2, 2, 2}));
        QCOMPARE(valuesIn(edited, {after, after.contents.front(), 1}, all), (Floats{3, 2, 1, 0}));
        QCOMPARE(valuesIn(checkpoint.layout, {before, before.contents.front()}, all), (Floats{1, 2, 3, 4}));
    }

    void expressionsNestAndAreReadByRegion() {
        MemoryCheckpoint checkpoint(2);
        plant(checkpoint, {{1, 256, 3, 512}, {0, 1, 0, 3}});
        Tensor& tensor = checkpoint.layout.tensors.front();
        sumReplicas(tensor.contents.front());
        const Content cast = castTo(DType::BF16, tensor, tensor.contents.front());
        // The sums 257 and 515 need more bits than bf16 has.
        QCOMPARE(valuesIn(checkpoint.layout, {tensor, cast}, {{0, 1}, {2, 1}}), (Floats{256, 516}));
        std::vector<std::size_t> replicas;
        forEachStoredInput({tensor, cast}, [&](const Values& input) { replicas.push_back(input.replica.value()); });
        QCOMPARE(replicas, (std::vector<std::size_t>{0, 1}));
    }

    void aCastKeepsAnInfinityAndMakesNone() {
        MemoryCheckpoint checkpoint(1);
        plant(checkpoint, {{1, -INFINITY, 1e5, 2}});
        const Tensor& tensor = checkpoint.layout.tensors.front();
        const Content cast = castTo(DType::F16, tensor, tensor.contents.front());
        QCOMPARE(valuesIn(checkpoint.layout, {tensor, cast}, {{0, 0}, {1, 2}}), (Floats{1, -INFINITY}));
        VERIFY_CONTAINS(errorOf([&] { valuesIn(checkpoint.layout, {tensor, cast}, fullBox({2, 2})); }),
                        "holds 100000, which would become infinite");
    }
};

TEST_CLASS(TestExpressions)
#include "test_expressions.moc"
