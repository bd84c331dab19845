#include "engine/support/process.h"
#include "tests/fixtures/serve_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/conversion/flow_view.h"
#include "views/inspector/heatmap.h"
#include "views/inspector/rank_grid.h"
#include "views/inspector/shard_map.h"

#include <QAbstractItemModelTester>
#include <QApplication>
#include <QClipboard>
#include <QLineEdit>
#include <QMimeData>
#include <QToolTip>

#include <cmath>
#include <csignal>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

constexpr std::string_view zero2Case = "zero2-bf16-dp3";

/// Qt's model tester watches every item model.
class Session : public Driver {
public:
    explicit Session(const fs::path& path = {}, const QString& view = {}) {
        for (QAbstractItemView* items : window.findChildren<QAbstractItemView*>())
            new QAbstractItemModelTester(items->model(), items);
        if (!path.empty())
            window.workspace().open(path, view);
        settle();
    }

    std::string view() const { return window.currentPage()->objectName().toStdString(); }
    void runJob() {
        click("run");
        waitFor([this] { return window.workspace().jobs().runningCount() == 0; }, "the job");
        settle();
    }
};

Index pixelsOf(const QImage& picture, const QColor& colour) {
    Index count = 0;
    for (int y = 0; y < picture.height(); ++y)
        for (int x = 0; x < picture.width(); ++x)
            count += picture.pixel(x, y) == colour.rgb() ? 1 : 0;
    return count;
}

/// The series has steps 3 and 4 of one run, of which the later has a moment a thousand times too large.
fs::path makeSeries(const Scratch& scratch) {
    const fs::path save = scratch.copy(checkpointCase(zero2Case), "save");
    const Spot spot = findValue(scratch.copy(save / "global_step3", "save/global_step4"), zero2Case,
                                "optimizer.exp_avg.blocks.1.1.weight", 100);
    overwrite(spot, 1000 * spot.value);
    return save;
}

} // namespace

class TestWindow : public QObject {
    Q_OBJECT
    Scratch m_home;

private slots:
    void initTestCase() { useHome(m_home.path()); }

    void opensATypedPathAndRemembersIt() {
        const Scratch scratch;
        const QString path = scratch.copy(checkpointCase(zero2Case), "<b>a & b").c_str();
        {
            Session session;
            session.window.useSavedSettings();
            session.type("path", path + "/absent\n");
            VERIFY_CONTAINS(session.window.message().toStdString(), "no such file");
            QCOMPARE(session.view(), "start");
            session.type("path", path + '\n');
            QCOMPARE(session.view(), "shards");
            QCOMPARE(session.window.message(), "");
            VERIFY_CONTAINS(session.textIn("summary"), "3 data");
            VERIFY_CONTAINS(session.textIn("summary"), "<b>a & b");
            QCOMPARE(session.selection().tensor(), "embed.weight");
            session.press("Ctrl+W");
            QCOMPARE(session.view(), "start");
        }
        Session later;
        later.clickButton("<b>a && b");
        QCOMPARE(later.view(), "shards");
    }

    void opensADroppedFolder() {
        Session session;
        QMimeData data;
        data.setUrls({QUrl::fromLocalFile(checkpointCase("zero3-fp16-dp2").c_str())});
        QDragEnterEvent enter({400, 400}, Qt::CopyAction, &data, Qt::LeftButton, {});
        QDropEvent drop({400, 400}, Qt::CopyAction, &data, Qt::LeftButton, {});
        QApplication::sendEvent(&session.window, &enter);
        QApplication::sendEvent(&session.window, &drop);
        session.settle();
        VERIFY_CONTAINS(session.textIn("summary"), "ZeRO-3");
    }

    void everyViewShowsEveryFormat_data() {
        QTest::addColumn<QString>("name");
        for (const char* name :
             {"3d-bf16-tp2-pp2-dp2", "dcp-fsdp2-dp3", "moe-zero2-bf16-dp4-ep2", "onebit-adam-fp16-dp2",
              "ort-lamb-mixed-dp4", "universal-from-zero3", "zero0-fp32-dp2", "zero1-fp32-dp12", "zero3-fp16-dp2"})
            QTest::newRow(name) << name;
    }
    void everyViewShowsEveryFormat() {
        QFETCH(QString, name);
        Session session(checkpointCase(name.toStdString()));
        QVERIFY(!session.find<ShardMap>("shard_map")->finestStrips().strips.empty());
        QVERIFY(!session.rowsOf("pieces").empty());
        session.press("Ctrl+2");
        QVERIFY(session.find<RegionView>("regions")->pieceAt({0.5, 0.5}));
        session.press("Ctrl+3");
        QVERIFY(session.find<Heatmap>("heatmap")->showsAllExactly());
        session.press("Ctrl+4");
        QVERIFY(!session.rowsOf("layers").empty());
        session.press("Ctrl+5");
        session.click("mode_merge");
        QCOMPARE(session.find<FlowView>("flow")->flow().targets.size(), 1U);
        QCOMPARE(session.window.message(), "");
    }

    void theTreeFiltersAndLightsPiecesOnAllRanks() {
        Session session(checkpointCase("zero3-bf16-dp3"));
        const QImage before = session.pictureOf("shard_map");
        session.press("Ctrl+F");
        QCOMPARE(session.window.focusWidget()->objectName(), "filter");
        session.type("filter", "WEIGHT blocks.1.1\n");
        QCOMPARE(session.selection().tensor(), "blocks.1.1.weight");
        QCOMPARE(session.rowsOf("tensors"), "blocks|300\n1|300\n1.weight|25 × 12\n");
        for (int rank = 0; rank < 3; ++rank)
            VERIFY_CONTAINS(session.rowsOf("pieces"),
                            fmt::format("exp_avg|float32|{0}|bf16_zero_pp_rank_{0}_mp_rank_00_optim_states.pt|{1}–{2}|",
                                        rank, 100 * rank, 100 * rank + 99));
        QVERIFY(session.pictureOf("shard_map") != before);
        session.type("filter", "\n");
        session.clickRow("tensors", "gain");
        QCOMPARE(session.selection().tensor(), "gain");
    }

    void theMapZoomsHoversAndSelects() {
        Session session(checkpointCase(zero2Case));
        const Spot spot =
            findValue(checkpointCase(zero2Case), zero2Case, "optimizer.exp_avg_sq.blocks.1.3.weight", 250);
        const int rank = spot.file.filename().string().at(std::strlen("bf16_zero_pp_rank_")) - '0';
        auto* map = session.find<ShardMap>("shard_map");
        const auto pixel = [&] { return map->toPixel(QPointF(static_cast<double>(spot.offset), rank + 0.5)); };
        Driver::turnWheel(map, pixel(), 8);
        session.settle();
        QVERIFY(map->view().width() < map->world().width() / 8);
        QCOMPARE(map->finestStrips().begin, static_cast<Index>(map->view().left()));

        QMouseEvent move(QEvent::MouseMove, pixel(), pixel(), Qt::NoButton, {}, {});
        QApplication::sendEvent(map, &move);
        session.settle();
        VERIFY_CONTAINS(QToolTip::text().toStdString(), "blocks.1.3.weight");
        VERIFY_CONTAINS(QToolTip::text().toStdString(), spot.file.filename().string());
        session.clickAt(map, pixel());
        QCOMPARE(session.selection().tensor(), "blocks.1.3.weight");
        QCOMPARE(session.selection().role(), "exp_avg_sq");
        QCOMPARE(session.selection().rank(), rank);
        QTest::keyClick(map, Qt::Key_Escape);
        QCOMPARE(map->view().size(), map->world());

        for (const auto& [colouring, key] : {std::pair{"Role", "exp_avg_sq"},
                                             {"Data type", "bfloat16"},
                                             {"Parameter group", "group 1"},
                                             {"RMS", "master: "}}) {
            const QImage before = session.pictureOf("shard_map");
            session.choose("colouring", colouring);
            VERIFY_CONTAINS(session.find<Legend>("legend")->texts().join('\n').toStdString(), key);
            QVERIFY(session.pictureOf("shard_map") != before);
        }
    }

    void aPlantedNanIsTwoClicksAway() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase(zero2Case));
        const Spot spot = findValue(copy, zero2Case, "optimizer.exp_avg.blocks.1.1.weight", 17 * 12 + 5);
        overwrite(spot, std::nanf(""));
        Session session(copy);
        QCOMPARE(pixelsOf(session.pictureOf("shard_map"), theme().nan), 0);
        session.choose("colouring", "NaN and Inf");
        QVERIFY(pixelsOf(session.pictureOf("shard_map"), theme().nan) > 0);

        session.click("tab_optimizer");
        session.clickAt(session.find<QWidget>("finding"), {60, 10});
        QCOMPARE(session.view(), "tensor");
        VERIFY_CONTAINS(session.textIn("pick_card"), "Element [17, 5]\n= NaN, on rank");
        VERIFY_CONTAINS(session.rowsOf("picked"),
                        fmt::format("exp_avg|NaN|{0}|bf16_zero_pp_rank_{0}_mp_rank_00_optim_states.pt|{1}\n",
                                    *session.selection().rank(), spot.offset));
        VERIFY_CONTAINS(session.textIn("pick_card"), spot.file.filename().string());
        VERIFY_CONTAINS(session.textIn("figures"), "1 NaN");

        session.press("Ctrl+K");
        VERIFY_CONTAINS(session.textIn("verdict"), "Damaged");
    }

    void aDamagedCheckpointSaysWhyItIsRefused() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase(zero2Case));
        const std::string lost = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
        Session session(copy, "reshape");
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
        fs::remove(copy / "global_step3" / lost);
        session.press("F5");
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        VERIFY_CONTAINS(session.textIn("remark"), lost);
        session.clickButton("Why?");
        QCOMPARE(session.view(), "shards");
        VERIFY_CONTAINS(session.textIn("findings"), lost);
        QCOMPARE(session.find<ShardMap>("shard_map")->rows().rows[1].status, "missing");
        QVERIFY(pixelsOf(session.pictureOf("shard_map"), theme().bad) > 1000);
    }

    void partitionsLeadFromARankToItsTensorsAndFromARegionToItsFile() {
        Session session(checkpointCase("3d-bf16-tp2-pp2-dp2"), "partitions");
        VERIFY_CONTAINS(session.textIn("grid_card"), "2 data × 2 tensor × 2 pipeline");
        auto* grid = session.find<RankGrid>("rank_grid");
        session.clickAt(grid, grid->cellOf(0).center());
        QVERIFY(session.rowsOf("holdings").find("4.mlp") == std::string::npos);
        for (const Qt::Key key : {Qt::Key_Down, Qt::Key_Down})
            QTest::keyClick(grid, key);
        session.settle();
        QCOMPARE(session.selection().rank(), 4);
        session.clickRow("holdings", "4.mlp.dense_4h_to_h.weight");
        VERIFY_CONTAINS(session.textIn("tensor_card"), "16 × 64");

        // The weight is row-parallel, so its last column is on the second tensor rank.
        auto* regions = session.find<RegionView>("regions");
        session.clickAt(regions, regions->toPixel(QPointF(63.5, 15.5)));
        VERIFY_CONTAINS(
            session.textIn("picked_region"),
            findValue(checkpointCase("3d-bf16-tp2-pp2-dp2"), "3d-bf16-tp2-pp2-dp2", "4.mlp.dense_4h_to_h.weight", 1023)
                .file.filename()
                .string());
        QCOMPARE(*session.selection().rank() % 2, 1);
        QCOMPARE(session.window.currentPage()->table().size(), 9);
    }

    void theHeatmapPicksJumpsAndRescales() {
        Session session(checkpointCase(zero2Case), "tensor");
        const Spot spot = findValue(checkpointCase(zero2Case), zero2Case, "embed.weight", 30 * 12 + 7);
        auto* map = session.find<Heatmap>("heatmap");
        session.clickAt(map, map->toPixel(QPointF(7.5, 30.5)));
        VERIFY_CONTAINS(session.textIn("pick_card"), "Element [30, 7]\n= " + numberText(spot.value, 9).toStdString());
        session.press("Ctrl+G");
        session.type("go_to", "[-1, 2]\n");
        QCOMPARE(session.selection().element(), 36 * 12 + 2);
        session.type("go_to", "37, 0\n");
        VERIFY_CONTAINS(session.textIn("status"), "no index into 37 × 12");
        session.press("F3");
        VERIFY_CONTAINS(session.textIn("status"), "no NaN");

        const ColourScale full = map->scale();
        auto* histogram = session.find<QWidget>("histogram");
        QTest::mousePress(histogram, Qt::LeftButton, {}, histogram->rect().center());
        QTest::mouseMove(histogram, histogram->rect().center() + QPoint(40, 5));
        QTest::mouseRelease(histogram, Qt::LeftButton, {}, histogram->rect().center() + QPoint(40, 5));
        QVERIFY(map->scale().high - map->scale().low < (full.high - full.low) / 4);
        session.click("auto_range");
        QVERIFY(map->scale() == full);
        session.choose("signal", "exp_avg_sq");
        session.click("logarithmic");
        QVERIFY(map->scale().logarithmic && map->scale().low > 0);
        QCOMPARE(map->tile()->reply.signal, "exp_avg_sq");
    }

    void oneValueAmongMillionsStaysVisibleInItsSlice() {
        const Scratch scratch;
        const fs::path file = scratch / "cube.safetensors";
        const Index data = writeZeros(file, {2, 3000, 4096});
        overwrite({file, data + 4 * ((3000 + 1777) * 4096 + 901)}, -5);
        overwrite({file, data + 4 * ((3000 + 333) * 4096 + 3333)}, std::nanf(""));
        Session session(file, "tensor");
        auto* map = session.find<Heatmap>("heatmap");
        const auto colourAt = [&](QPointF cell) {
            return QColor(session.pictureOf("heatmap").pixel(
                map->toPixel(map->tile()->cellArea(*map->tile()->cellAt(cell)).center()).toPoint()));
        };
        QCOMPARE(colourAt({901, 1777}), colourAt({2000, 2000}));
        session.type("axis_0", "1\n");
        QCOMPARE(session.textIn("status"), "Exact");
        QCOMPARE(colourAt({901, 1777}), QColor(sequentialColour(0)));
        QCOMPARE(colourAt({2000, 2000}), QColor(sequentialColour(1)));
        QCOMPARE(colourAt({3333, 333}), theme().nan);

        session.type("axis_0", "0\n");
        session.click("largest");
        VERIFY_CONTAINS(session.textIn("pick_card"), "Element [1, 1777, 901]\n= -5");
        QCOMPARE(map->tile()->values[*map->tile()->cellAt({901, 1777})], -5);
        QCOMPARE(map->tile()->reply.rowsPerCell, 1);
        session.click("next_nan");
        VERIFY_CONTAINS(session.textIn("pick_card"), "Element [1, 333, 3333]\n= NaN");
    }

    void stepsAreListedComparedAndDrawnOverTime() {
        const Scratch scratch;
        const fs::path save = makeSeries(scratch);
        fs::remove(scratch.copy(save / "global_step3", "save/global_step5") /
                   "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt");
        Session session(save);
        QCOMPARE(session.view(), "steps");
        VERIFY_CONTAINS(session.rowsOf("step_list"), "global_step3  (open)");
        session.clickRow("step_list", "global_step5");
        VERIFY_CONTAINS(session.textIn("findings"), "bf16_zero_pp_rank_2");
        session.clickRow("step_list", "global_step4");
        session.click("compare_step");
        VERIFY_CONTAINS(session.textIn("comparison"), "Not equal");
        VERIFY_CONTAINS(session.rowsOf("differences"), "blocks.1.1.weight|exp_avg|1|");
        QVERIFY(session.find<Heatmap>("map_difference")->showsAllExactly());
        QCOMPARE(std::ranges::count(session.find<Heatmap>("map_difference")->tile()->values, 0), 299);
        session.type("absolute", "1e9\n");
        VERIFY_CONTAINS(session.textIn("comparison"), "Equal within the tolerance");
        session.type("absolute", "\n");
        session.clickRow("differences", "blocks.1.1.weight", true);
        VERIFY_CONTAINS(session.textIn("pick_card"), "Element [8, 4]");
        VERIFY_CONTAINS(session.textIn("figures"), "299 zero");

        session.click("tab_optimizer");
        VERIFY_CONTAINS(session.rowsOf("groups"), "[0.9, ");
        VERIFY_CONTAINS(session.rowsOf("state"), "ds_config");
        session.click("over_steps");
        session.selection().setStep({{4, 0}});
        session.settle();
        session.clickRow("suspects", "blocks.1");
        QCOMPARE(session.view(), "tensor");
        QVERIFY(session.selection().summary().path.ends_with("global_step4"));
    }

    void clicksThroughAReshape_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QStringList>("degrees");
        QTest::addColumn<int>("ranks");
        QTest::newRow("ZeRO-2") << "zero2-bf16-dp3" << QStringList{"dp=5"} << 5;
        QTest::newRow("3D") << "3d-bf16-tp2-pp2-dp2" << QStringList{"dp=3", "tp=1"} << 6;
        QTest::newRow("MoE") << "moe-zero2-bf16-dp4-ep2" << QStringList{"dp=8", "ep=4"} << 8;
    }
    void clicksThroughAReshape() {
        QFETCH(QString, name);
        QFETCH(QStringList, degrees);
        QFETCH(int, ranks);
        const Scratch scratch;
        const fs::path source = checkpointCase(name.toStdString());
        Session session(source);
        session.click("tab_reshape");
        for (const QString& degree : degrees)
            session.type(degree.left(2), degree.mid(3) + '\n');
        session.type("destination", (scratch / "out").c_str());
        QCOMPARE(std::ssize(session.find<FlowView>("flow")->flow().targets), ranks);
        session.click("copy_command");
        VERIFY_CONTAINS(QApplication::clipboard()->text().toStdString(), "--dp " + degrees[0].mid(3).toStdString());
        QVERIFY(!fs::exists(scratch / "out"));
        session.runJob();
        session.click("prove");
        VERIFY_CONTAINS(session.textIn("outcome"), "bit for bit");

        QCOMPARE(readFile(scratch / "out/latest"), "global_step3");
        QCOMPARE(
            std::ranges::count_if(fs::directory_iterator(scratch / "out/global_step3"),
                                  [](const auto& file) { return file.path().string().ends_with("optim_states.pt"); }),
            ranks);
        QCOMPARE(runShardscope({"merge", scratch / "out", scratch / "merged.safetensors", "--optimizer"}).status, 0);
        for (const std::string& tensor : session.selection().catalog().names)
            if (tensor.ends_with(".weight"))
                QVERIFY(storedBytes(scratch / "merged.safetensors", tensor) ==
                        storedBytes(fs::path(source).replace_filename("expected.safetensors"), tensor));
        session.click("open_result");
        QCOMPARE(std::ssize(session.find<ShardMap>("shard_map")->rows().rows), ranks);
    }

    void matchesTheLoadingRun() {
        const Scratch scratch;
        const fs::path example = scratch / "example";
        QCOMPARE(
            runShardscope({"reshape", checkpointCase(zero2Case), example, "--dp", "5", "--zero-stage", "3"}).status, 0);
        Session session(checkpointCase(zero2Case), "reshape");
        const auto command = [&] { return session.find<QLineEdit>("command")->text().toStdString(); };
        session.type("destination", (scratch / "out").c_str());
        session.choose("precision", "fp16");
        VERIFY_CONTAINS(command(), "--precision fp16");
        session.type("like", example.c_str());
        VERIFY_CONTAINS(command(), "--like '" + example.string());
        QVERIFY(command().find("--precision") == std::string::npos);
        session.runJob();
        const Json topology = runShardscope({"inspect", scratch / "out", "--json"}).json()["topology"];
        QCOMPARE(std::pair(topology["dp"].integer(), topology["zero_stage"].integer()),
                 (std::pair<Index, Index>(5, 3)));

        session.click("tab_reshape");
        session.click("more");
        session.type("names", (scratch / "absent.json").c_str());
        VERIFY_CONTAINS(session.textIn("remark"), "absent.json");
    }

    void explainsAnImpossibleTargetInPlace() {
        const Scratch scratch;
        Session session(checkpointCase("moe-zero2-bf16-dp4-ep2"), "reshape");
        session.type("destination", (scratch / "out").c_str());
        session.type("dp", "3\n");
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        VERIFY_CONTAINS(session.textIn("remark"), "3");
        QVERIFY(session.find<FlowView>("flow")->flow().targets.empty());
        session.type("dp", "2\n");
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
        session.click("more");
        session.type("memory", "lots");
        VERIFY_CONTAINS(session.textIn("remark"), "lots");
    }

    void sharesTheWritingAmongHosts() {
        const Scratch scratch;
        replaceFile(scratch / "hosts", "localhost\n");
        Session session(checkpointCase(zero2Case), "reshape");
        session.type("destination", (scratch / "out").c_str());
        session.click("more");
        session.choose("place", "A Slurm job");
        session.type("slurm_partition", "cpu");
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(),
                        "--slurm --nodes 1 --slurm-partition cpu");
        session.choose("place", "Hosts in a file");
        VERIFY_CONTAINS(session.textIn("remark"), "Choose a host file");
        session.type("hostfile", (scratch / "hosts").c_str());
        session.type("writers", "3\n");
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(), "--ranks 3 --hostfile");
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
    }

    void asksForMissingSplitRules() {
        const Scratch scratch;
        Session session(checkpointCase(zero2Case), "reshape");
        session.type("destination", (scratch / "out").c_str());
        session.type("tp", "2\n");
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        for (QWidget* question : session.find<QWidget>("rules")->findChildren<QWidget*>("rule"))
            QTest::keyClicks(question, "T");
        session.settle();
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(), "replicated");
        session.runJob();
        QCOMPARE(runShardscope({"inspect", scratch / "out", "--json"}).json()["topology"]["tp"].integer(), 2);
    }

    void settlesCopiesThatDiffer() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase("3d-bf16-tp2-pp2-dp2"));
        const std::string bytes =
            storedBytes(dataPath("checkpoints/3d-bf16-tp2-pp2-dp2/expected.safetensors"), "1.input_layernorm.weight");
        const fs::path file = copy / "global_step3/bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt";
        const fs::path other = copy / "global_step3/bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt";
        for (const fs::path& candidate : {file, other})
            if (const std::size_t at = readFile(candidate).find(bytes.substr(0, 8)); at != std::string::npos)
                overwrite({candidate, static_cast<Index>(at)}, 7);
        Session session(copy, "reshape");
        session.click("mode_merge");
        VERIFY_CONTAINS(session.textIn("remark"), "1.input_layernorm.weight");
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        session.clickButton("Take the First");
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(), "--replicas first");
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
    }

    void exportsBf16Weights() {
        const Scratch scratch;
        Session session(scratch.copy(checkpointCase("zero3-bf16-dp3"), "run"), "reshape");
        session.click("mode_merge");
        session.choose("dtype", "bf16");
        session.runJob();
        session.click("prove");
        VERIFY_CONTAINS(session.textIn("outcome"), "but for rounding");
        QCOMPARE(storedBytes(scratch / "run-step3-bf16.safetensors", "embed.weight").size(), 37U * 12 * 2);

        // A proof that cannot fail is none.
        const fs::path written = scratch / "run-step3-bf16.safetensors";
        overwrite({written, static_cast<Index>(readFile(written).find(storedBytes(written, "embed.weight")))}, 3);
        session.click("tab_jobs");
        session.click("prove");
        VERIFY_CONTAINS(session.textIn("outcome"), "Not equal");
    }

    void cancelsAJobAndLeavesNothing() {
        const Scratch scratch;
        writeZeros(scratch / "large.safetensors", {1 << 16, 1 << 14});
        Session session(scratch / "large.safetensors", "reshape");
        session.click("run");
        session.click("cancel");
        session.waitFor([&] { return session.window.workspace().jobs().runningCount() == 0; }, "the job");
        session.settle();
        VERIFY_CONTAINS(session.textIn("outcome"), "Cancelled");
        QCOMPARE(std::distance(fs::directory_iterator(scratch.path()), {}), 1);
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
    }

    void restartsServeAndKeepsTheSelection() {
        Session session(checkpointCase(zero2Case));
        session.clickRow("tensors", "mix.weight");
        ::kill(static_cast<pid_t>(session.window.workspace().backend().processId()), SIGKILL);
        session.waitFor([&] { return session.window.message().contains("has stopped"); }, "the banner");
        session.click("tab_tensor");
        session.clickButton("Restart");
        session.waitFor([&] { return session.find<Heatmap>("heatmap")->tile() != nullptr; }, "the heatmap");
        QCOMPARE(session.window.message(), "");
        QCOMPARE(session.find<Heatmap>("heatmap")->tile()->reply.shape, (std::vector<Index>{12, 12}));
    }

    void everyViewFitsALaptopsScreen() {
        Session session(checkpointCase("3d-bf16-tp2-pp2-dp2"));
        for (const char* view : {"shards", "partitions", "tensor", "optimizer", "reshape", "compare", "steps", "jobs",
                                 "new_run", "start"}) {
            session.window.showView(view);
            session.settle();
            const QSize least = session.window.minimumSizeHint();
            QVERIFY2(least.width() <= 1280 && least.height() <= 700,
                     qPrintable(QString("%1 needs %2 x %3").arg(view).arg(least.width()).arg(least.height())));
        }
    }

    void switchesThemeAndExports() {
        const Scratch scratch;
        Session session(checkpointCase(zero2Case));
        session.press("Ctrl+Shift+D");
        QVERIFY(session.pictureOf("shard_map").pixelColor(1, 1).lightness() < 60);
        session.press("Ctrl+Shift+D");
        QVERIFY(session.pictureOf("shard_map").pixelColor(1, 1).lightness() > 200);
        savePicture(*session.window.currentPage()->picture(), (scratch / "map.PDF").c_str());
        QVERIFY(readFile(scratch / "map.PDF").starts_with("%PDF"));
        saveTable(session.window.currentPage()->table(), (scratch / "pieces.csv").c_str());
        QVERIFY(readFile(scratch / "pieces.csv").starts_with("Role,Type,Rank,File,"));
        QCOMPARE(csvOf({{"=cmd()", "-1.5", "a,\"b\"\n"}}), "'=cmd(),-1.5,\"a,\"\"b\"\"\n\"\r\n");
    }

    void tablesSortNumbersAndNamesNaturally() {
        const QStringList names{"h.10", "h.2", "h.1"};
        const std::vector<double> values{2e-3, std::nan(""), 1e-10};
        TableView table("t", {{"Name", 0, Column::Left, [&](int row) { return Cell{names[row]}; }},
                              {"Value", 50, Column::Right, [&](int row) { return numberCell(values[row]); }}});
        const QAbstractItemModelTester tester(table.model());
        table.setRowCount(3);
        const auto order = [&] { return table.table()[1][0] + table.table()[2][0] + table.table()[3][0]; };
        table.sortByColumn(0, Qt::AscendingOrder);
        QCOMPARE(order(), "h.1h.2h.10");
        table.sortByColumn(1, Qt::DescendingOrder);
        QCOMPARE(order(), "h.2h.10h.1");
    }

    void takesScreenshotsWithoutADisplay() {
        const Scratch scratch;
        const Outcome taken =
            runShardscope({"gui", checkpointCase(zero2Case), "--view", "tensor", "--screenshot", scratch / "view.png"});
        QVERIFY2(taken.status == 0, taken.errors.c_str());
        const QImage picture((scratch / "view.png").c_str());
        QCOMPARE(picture.size(), QSize(1600, 1000));
        QVERIFY(pixelsOf(picture, theme().surface) + pixelsOf(picture, theme().window) < 1600 * 1000 * 3 / 4);
        for (const auto& [path, view, message] : {std::tuple{scratch.path(), "shards", "checkpoint"},
                                                  {checkpointCase(zero2Case), "pie", "no view 'pie'"}}) {
            const Outcome refused = runShardscope({"gui", path, "--view", view, "--screenshot", scratch / "none.png"});
            QCOMPARE(refused.status, 2);
            VERIFY_CONTAINS(refused.errors, message);
            QVERIFY(!fs::exists(scratch / "none.png"));
        }
        const CapturedOutput bare =
            runAndCapture({.arguments = {programPath()}, .environment = {{"DISPLAY", ""}, {"WAYLAND_DISPLAY", ""}}},
                          std::chrono::minutes(1));
        VERIFY_CONTAINS(bare.text, "no display");
        VERIFY_CONTAINS(bare.text, "reshape");
    }
};

TEST_CLASS_WITH(TestWindow, runTests<TestWindow, QApplication>)
#include "test_window.moc"
