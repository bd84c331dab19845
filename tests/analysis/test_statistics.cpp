#include "engine/analysis/values/quantity.h"
#include "engine/analysis/values/statistics.h"
#include "engine/analysis/values/tensor_explorer.h"
#include "engine/formats/open.h"
#include "tests/fixtures/planting.h"

#include <hwy/targets.h>

#include <cmath>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

std::vector<float> randomValues(std::size_t count, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<float> values(count);
    for (float& value : values)
        value = std::normal_distribution<float>()(random);
    return values;
}

bool near(double got, double want) {
    return std::abs(got - want) <= 1e-9 * std::abs(want) + 1e-12;
}

template <class T>
std::vector<T> decoded(const std::string& base64) {
    const QByteArray bytes = QByteArray::fromBase64(QByteArray::fromStdString(base64));
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
}

void compareWithReference(std::span<const float> a, const float* b) {
    const kernels::Tally got = kernels::tally(a);
    const kernels::Tally want = kernels::reference::tally(a);
    const auto exact = [](const kernels::Tally& t) {
        return std::tuple(t.count, t.zeros, t.nans, t.infinities, t.min, t.max, t.minAt, t.maxAt, t.firstNonFinite,
                          t.lastNonFinite);
    };
    QVERIFY(exact(got) == exact(want));
    QVERIFY(std::abs(got.sum - want.sum) <= 1e-12 * std::sqrt(want.squares) * static_cast<double>(a.size()) &&
            near(got.squares, want.squares));

    const auto all = [](const kernels::Gap& g) {
        return std::tuple(g.differing, g.beyondTolerance, g.absolute, g.relative, g.absoluteAt, g.relativeAt);
    };
    QVERIFY(all(kernels::gapBetween(a, b, {0.25F, 0.5F})) == all(kernels::reference::gapBetween(a, b, {0.25F, 0.5F})));
    QVERIFY(near(kernels::movement(a, b).change, kernels::reference::movement(a, b).change));
    QVERIFY(near(kernels::movement(a, b).before, kernels::reference::movement(a, b).before));

    std::vector<float> update(a.size());
    std::vector<float> wanted(a.size());
    kernels::adamUpdate(a, b, 1e-8F, update.data());
    kernels::reference::adamUpdate(a, b, 1e-8F, wanted.data());
    QCOMPARE(kernels::reference::gapBetween(update, wanted.data(), {}).differing, 0);
}

const CheckpointRef zero2Ref = refOf(zero2);

} // namespace

class TestStatistics : public QObject {
    Q_OBJECT

private slots:
    void cleanup() { hwy::SetSupportedTargetsForTest(0); }

    void everyInstructionSetMatchesTheReference() {
        for (const auto target : hwy::SupportedAndGeneratedTargets()) {
            hwy::SetSupportedTargetsForTest(target);
            for (const std::size_t count : {0, 1, 7, 64, 515, 4096, 9001}) {
                for (const float special : {0.0F, NAN, INFINITY, -INFINITY, 3e38F, 1e-42F}) {
                    std::vector<float> a = randomValues(count + 1, 1);
                    std::vector<float> b = randomValues(count + 1, 2);
                    std::copy_n(a.begin(), count / 3, b.begin());
                    a[count] = a[count / 2] = b[count / 2] = b[count * 3 / 4] = special;
                    compareWithReference(std::span(a).subspan(1), b.data() + 1);
                    QVERIFY2(!QTest::currentTestFailed(),
                             fmt::format("{}, {} values, {}", hwy::TargetName(target), count, special).c_str());
                }
            }
        }
    }

    void figuresAreThoseOfTheLiveOptimizer_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QString>("tensor");
        QTest::newRow("zero 1") << "zero1-fp32-dp12" << "embed.weight";
        QTest::newRow("zero 3") << "zero3-bf16-dp3" << "blocks.1.1.weight";
        QTest::newRow("row-parallel") << "3d-bf16-tp2-pp2-dp2" << "2.mlp.dense_4h_to_h.weight";
    }

    void figuresAreThoseOfTheLiveOptimizer() {
        QFETCH(QString, name);
        QFETCH(QString, tensor);
        const std::vector<float> m = expectedValues(name.toStdString(), "optimizer.exp_avg." + tensor.toStdString());
        const std::vector<float> v = expectedValues(name.toStdString(), "optimizer.exp_avg_sq." + tensor.toStdString());
        double squares = 0;
        for (std::size_t i = 0; i < m.size(); ++i)
            squares += std::pow(m[i] / (std::sqrt(v[i]) + 1e-8F), 2);
        const StatisticsReply reply = ask(StatisticsRequest{
            refOf(checkpointCase(name.toStdString())), {tensor.toStdString()}, {"exp_avg", "update"}, 0, true});
        QCOMPARE(reply.tensors.size(), 2U);
        QCOMPARE(reply.tensors[0].summary.min, std::ranges::min(m));
        QCOMPARE(*reply.tensors[0].maxAt, std::ranges::max_element(m) - m.begin());
        QVERIFY(near(reply.tensors[1].summary.norm, std::sqrt(squares)));
        QVERIFY(reply.tensors[1].ranks.size() > 1);
        Index count = 0;
        for (const RankSummary& rank : reply.tensors[1].ranks) {
            count += rank.summary.count;
            squares -= rank.summary.norm * rank.summary.norm;
        }
        QCOMPARE(count, std::ssize(m));
        QVERIFY(std::abs(squares) < 1e-6);
    }

    void histogramsAreExactAcrossChunks() {
        std::vector<float> values = randomValues(300'000, 3);
        for (std::size_t i = 0; i < values.size(); ++i)
            values[i] *= std::exp2(static_cast<float>(i) / 20'000);
        values[70'000] = NAN;
        values[5] = 0;
        MemoryCheckpoint memory(7);
        memory.add("w", {300, 1000}, role::weight, values);
        Task task;
        const QuantityStatistics figures = computeStatistics(memory.layout, nullptr, {.bins = 50}, task).tensors.at(0);
        QCOMPARE(figures.summary.nans, 1);
        QCOMPARE(figures.summary.zeros, 1);
        QCOMPARE(*figures.firstNonFiniteAt, 70'000);
        for (const bool logarithmic : {false, true}) {
            const Histogram& histogram = logarithmic ? figures.logHistogram : figures.histogram;
            QVERIFY(histogram.counts.size() > 24 && histogram.counts.size() <= 50);
            std::vector<Index> counts(histogram.counts.size());
            for (const float value : values)
                if (std::isfinite(value) && !(logarithmic && value == 0))
                    ++counts.at(std::ranges::upper_bound(histogram.edges, logarithmic ? std::abs(value) : value) -
                                histogram.edges.begin() - 1);
            QCOMPARE(histogram.counts, counts);
        }
    }

    void lostTensorsGetAnErrorInsteadOfFigures() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(zero2Ref.path);
        fs::remove(copy / "global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt");
        const StatisticsReply reply = ask(StatisticsRequest{refOf(copy), {"embed.*"}, {"weight", "exp_avg"}});
        QCOMPARE(reply.tensors.at(0).summary.count, 37 * 12);
        VERIFY_CONTAINS(reply.tensors.at(1).error, "zero_pp_rank_0");
        QVERIFY(!reply.totals.at(1).error.empty());
        const TileReply tile = ask(TileRequest{{refOf(copy), "embed.weight", "exp_avg"}});
        QCOMPARE(decoded<std::uint8_t>(tile.flags).front(), cell_flag::lost);
    }

    void slicesReadAsInPython() {
        QVERIFY(parseSlice("[-1, 2:]", {5, 4, 3}) == (Box{{4, 2, 0}, {1, 2, 3}}));
        QVERIFY(parseSlice(":-2,1:100", {5, 4}) == (Box{{0, 1}, {3, 3}}));
        VERIFY_CONTAINS(errorOf([] { parseSlice("5", {5}); }), "outside");
        VERIFY_CONTAINS(errorOf([] { parseSlice("0,0", {5}); }), "too many axes");
        VERIFY_CONTAINS(errorOf([] { parseSlice("::2", {5}); }), "not an index");
    }

    void inspectPrintsValuesAndStatistics() {
        const std::vector<float> expected = expectedValues("zero2-bf16-dp3", "optimizer.exp_avg.embed.weight");
        const Json values = runShardscope({"inspect", zero2Ref.path, "--tensor", "head.weight", "--role", "exp_avg",
                                           "--slice", "30,2:4", "--json"})
                                .json();
        QCOMPARE(values["values"].array().size(), 2U);
        QCOMPARE(values["values"].array()[1].number(), expected[30 * 12 + 3]);
        VERIFY_CONTAINS(
            runShardscope({"inspect", zero2Ref.path, "--tensor", "embed.weight", "--role", "exp_avg"}).output,
            fmt::format("{}", expected[12]));
        QCOMPARE(ask(ValuesRequest{zero2Ref, "seen"}).values.at(0).integer() % 2, 1); // no float holds it
        const Outcome table = runShardscope({"inspect", zero2Ref.path, "--stats", "--per-rank", "--histogram"});
        for (const char* part : {"update", "rank 2", "total", "####"})
            VERIFY_CONTAINS(table.output, part);
        const Outcome unknown = runShardscope({"inspect", zero2Ref.path, "--tensor", "embed.weight", "--role", "grad"});
        QCOMPARE(unknown.status, 2);
        VERIFY_CONTAINS(unknown.errors, "exp_avg_sq");
    }

    void oneOutlierSurvivesInATile() {
        std::vector<float> values(3000 * 1500, 0.5F);
        values[2999 * 1500 + 1499] = 9;
        values[1234 * 1500 + 77] = NAN;
        MemoryCheckpoint memory(4);
        memory.add("w", {3000, 1500}, role::weight, values);
        TensorExplorer probe(memory.layout, nullptr, {.tensor = "w"});
        Task task;
        const TileReply tile = drawTile(probe, {.height = 100, .width = 64}, task);
        QVERIFY(tile.exact);
        QCOMPARE(tile.rowsPerCell, 30);
        QCOMPARE(tile.width, 63);
        QCOMPARE(tile.max, 9);
        QCOMPARE(decoded<float>(tile.highs).back(), 9);
        QCOMPARE(decoded<float>(tile.lows), std::vector<float>(6300, 0.5F));
        std::vector<std::uint8_t> flags(6300);
        flags[1234 / 30 * 63 + 77 / 24] = cell_flag::nan;
        QCOMPARE(decoded<std::uint8_t>(tile.flags), flags);
        QCOMPARE(decoded<std::int32_t>(tile.ranks)[25 * 63 - 1], 0);
        QCOMPARE(decoded<std::int32_t>(tile.ranks)[25 * 63], 1);
        QVERIFY(!drawTile(probe, {.height = 100, .width = 64, .preview = true}, task).exact);

        QCOMPARE(searchElement(probe, {.goal = SearchGoal::Largest}, task).index, (Shape{2999, 1499}));
        const SearchReply next = searchElement(probe, {.after = 2000 * 1500}, task);
        QCOMPARE(next.index, (Shape{1234, 77}));
        QVERIFY(next.wrapped && std::isnan(next.value));
    }

    void tilesTakeAnyTwoAxes() {
        std::vector<float> values(2 * 3 * 4);
        std::iota(values.begin(), values.end(), 0);
        MemoryCheckpoint memory(5);
        memory.add("cube", {2, 3, 4}, role::weight, values);
        memory.add("vector", {24}, role::weight, values);
        memory.add("scalar", {}, role::weight, {7});
        const auto highsOf = [&](const char* name, const TileRequest& request) {
            TensorExplorer probe(memory.layout, nullptr, {.tensor = name});
            Task task;
            return decoded<float>(drawTile(probe, request, task).highs);
        };
        QCOMPARE(highsOf("cube", {.rowAxis = 0, .columnAxis = 1, .position = {0, 0, 3}, .columnBegin = 1}),
                 (std::vector<float>{7, 11, 19, 23}));
        QCOMPARE(highsOf("vector", {.width = 3}), (std::vector<float>{7, 15, 23}));
        QCOMPARE(highsOf("scalar", {}), std::vector<float>{7});
        VERIFY_CONTAINS(errorOf([&] { highsOf("cube", {.position = {2, 0, 0}}); }), "no position");
        VERIFY_CONTAINS(errorOf([&] { highsOf("cube", {.height = 1 << 20, .width = 1 << 20}); }), "cells");
    }

    void aPickLeadsToTheBytesAndABaselineToTheChange() {
        const Scratch scratch;
        const fs::path original = checkpointCase("3d-bf16-tp2-pp2-dp2");
        const fs::path copy = scratch.copy(original);
        const QuantityRef values{refOf(copy), "2.mlp.dense_4h_to_h.weight", "exp_avg", {}, refOf(original)};
        plant(copy, values.tensor, "exp_avg", {200, 201}, [](float) { return 42.0F; });
        const SearchReply found = ask(SearchRequest{values, SearchGoal::Largest});
        QCOMPARE(*found.element, 200);
        const PickReply pick = ask(PickRequest{values, found.index});
        QCOMPARE(pick.shown.number(), found.value);
        const PickedValue& picked = *std::ranges::find(pick.values, "exp_avg", &PickedValue::signal);
        QCOMPARE(picked.value.number(), 42);
        float stored = 0;
        FileHandle::openToRead(copy / "global_step3" / fs::path(picked.file).filename())
            .readAt(*picked.byteOffset, std::as_writable_bytes(std::span(&stored, 1)));
        QCOMPARE(stored, 42);
        const Summary change =
            ask(StatisticsRequest{values.checkpoint, {}, {"exp_avg"}, 0, false, values.baseline}).totals.at(0).summary;
        QCOMPARE(change.count - change.zeros, 1);
    }
};

TEST_CLASS(TestStatistics)
#include "test_statistics.moc"
