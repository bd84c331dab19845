#include "engine/messages/frame.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/serve/server.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/serve_fixtures.h"

#include <QProcess>

#include <csignal>
#include <thread>

#include <unistd.h>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

template <class Request>
typename Request::Reply answer(const Request& request) {
    static CheckpointCache checkpoints;
    Task task;
    Context context{task, checkpoints};
    return handle(request, context);
}

std::vector<Frame> framesIn(std::string_view text) {
    std::vector<Frame> frames;
    for (const std::string& line : split(trimmed(text), '\n'))
        frames.push_back(parseFrame(line));
    std::erase_if(frames, [](const Frame& frame) { return frame.type == FrameType::Progress; });
    return frames;
}

/// A real `serve` gets this input, which then ends. Its answers are returned by id.
std::vector<Frame> converse(const std::string& input) {
    QProcess process;
    process.setWorkingDirectory(dataPath("").c_str());
    process.start(programPath().c_str(), {"serve"});
    process.write(QByteArray::fromStdString(input));
    process.closeWriteChannel();
    process.waitForFinished(120'000);
    std::vector<Frame> frames = framesIn(process.readAllStandardOutput().toStdString());
    std::ranges::stable_sort(frames, {}, &Frame::id);
    return frames;
}

/// The request goes through a `serve` that is gone by the time that this returns.
JobStatus startJob(const Conversion& conversion) {
    return fromJson<JobStatus>(
        converse(encodeFrame({FrameType::Request, 1, "start_job", toJson(StartJobRequest{conversion})})).at(1).body);
}

JobStatus waitForEnd(const std::string& id) {
    JobStatus status;
    std::ignore = QTest::qWaitFor(
        [&] {
            const JobsReply reply = answer(JobsRequest{});
            status = *std::ranges::find(reply.jobs, id, &JobStatus::id);
            return status.state != JobState::Running;
        },
        120'000);
    return status;
}

void addCases() {
    QTest::addColumn<QString>("name");
    for (const fs::directory_entry& entry : fs::directory_iterator(dataPath("checkpoints")))
        if (entry.is_directory())
            QTest::newRow(entry.path().filename().c_str()) << entry.path().filename().c_str();
}

} // namespace

class TestServe : public QObject {
    Q_OBJECT
    Scratch m_state;

private slots:
    void initTestCase() { qputenv("XDG_STATE_HOME", m_state.path().c_str()); }

    void answersTheSampleOfVersionOne() {
        const std::vector<Frame> frames = converse(readFile(dataPath("serve/requests-v1.jsonl")));
        QCOMPARE(frames.size(), 4U);
        QCOMPARE(frames[0].type, FrameType::Hello);
        VERIFY_CONTAINS(toText(frames[0].body["operations"]), "\"shard_map\"");
        QCOMPARE(frames[1].body["topology"]["dp"].integer(), 3);
        QCOMPARE(frames[2].body["rows"].array().size(), 3U);
        QCOMPARE(frames[3].type, FrameType::Error);
        QCOMPARE(frames[3].body["status"].integer(), 2);
        VERIFY_CONTAINS(frames[3].body["message"].string(), "checkpoints/absent");
    }

    void explainsABadLineAndGoesOn_data() {
        QTest::addColumn<QString>("line");
        QTest::addColumn<QString>("message");
        QTest::newRow("no JSON") << "Welcome to the cluster" << "frame";
        QTest::newRow("no object") << "[1]" << "a frame is a JSON object";
        QTest::newRow("other version") << R"({"version":2,"type":"request","id":1})" << "protocol version 2";
        QTest::newRow("unknown operation")
            << R"({"version":1,"type":"request","id":1,"operation":"fly"})" << "no operation 'fly'";
        QTest::newRow("no id") << R"({"version":1,"type":"request","operation":"jobs"})" << "positive \"id\"";
        QTest::newRow("a reply") << R"({"version":1,"type":"reply","id":1})" << "a client sends";
        QTest::newRow("wrong type")
            << R"({"version":1,"type":"request","id":1,"operation":"ranks","body":{"checkpoint":5}})" << "checkpoint";
        QTest::newRow("too fine")
            << R"({"version":1,"type":"request","id":1,"operation":"shard_map","body":{"columns":99999}})"
            << "4096 columns";
    }
    void explainsABadLineAndGoesOn() {
        QFETCH(QString, line);
        QFETCH(QString, message);
        const auto frames =
            converse(line.toStdString() + "\r\n\r\n" + R"({"version":1,"type":"request","id":7,"operation":"jobs"})");
        QCOMPARE(frames.size(), 3U);
        QCOMPARE(frames[1].type, FrameType::Error);
        VERIFY_CONTAINS(frames[1].body["message"].string(), message.toStdString());
        QCOMPARE(frames[2].type, FrameType::Reply);
    }

    void parsesAnyPortionsAndSkipsALongLine() {
        const std::string text =
            encodeFrame({FrameType::Cancel, 1}) + std::string(500, 'x') + '\n' + encodeFrame({FrameType::Cancel, 2});
        for (const std::size_t portion : {1, 7, 1000}) {
            std::string log;
            FrameParser parser([&](const Frame& frame) { log += std::to_string(frame.id); },
                               [&](const std::string&) { log += '!'; }, 100);
            for (std::size_t at = 0; at < text.size(); at += portion)
                parser.feed(std::string_view(text).substr(at, portion));
            QCOMPARE(log, "1!2");
        }
    }

    void findsTheGreetingAfterALoginsNoise() {
        std::vector<FrameType> seen;
        FrameParser parser([&](const Frame& frame) { seen.push_back(frame.type); }, [](const std::string&) {});
        parser.feed("Welcome\n\x1b]0;{node}\a" + encodeFrame({FrameType::Hello}));
        QCOMPARE(seen, std::vector{FrameType::Hello});
    }

    void aQuickRequestOvertakesASlowOneThatIsThenCancelled() {
        Operations operations;
        operations["quick"] = [](const Json&, Context&) { return Json(1); };
        operations["endless"] = [](const Json&, Context& context) -> Json {
            for (context.task.begin("Spinning");; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
                context.task.advance(1);
        };
        std::array<int, 2> in{}, out{};
        QVERIFY(::pipe(in.data()) == 0 && ::pipe(out.data()) == 0);
        std::jthread server([&] { serve(operations, in[0], out[1]); });
        std::vector<std::pair<FrameType, Index>> seen;
        FrameParser parser(
            [&](const Frame& frame) {
                seen.emplace_back(frame.type,
                                  frame.type == FrameType::Error ? frame.body["status"].integer() : frame.id);
            },
            {});
        const auto sendAndAwait = [&](const Frame& frame, std::pair<FrameType, Index> awaited) {
            const std::string line = encodeFrame(frame);
            QCOMPARE(::write(in[1], line.data(), line.size()), std::ssize(line));
            for (char byte = 0; std::ranges::count(seen, awaited) == 0 && ::read(out[0], &byte, 1) == 1;)
                parser.feed({&byte, 1});
        };
        sendAndAwait({FrameType::Request, 1, "endless"}, {FrameType::Progress, 1});
        sendAndAwait({FrameType::Request, 2, "quick"}, {FrameType::Reply, 2});
        sendAndAwait({FrameType::Cancel, 1}, {FrameType::Error, 130});
        ::close(in[1]);
        server.join();
        for (const int end : {in[0], out[0], out[1]})
            ::close(end);
        QCOMPARE(seen.back(), std::pair(FrameType::Error, Index{130}));
    }

    void aJobOutlivesServeAndEqualsItsCommandLine() {
        const Scratch scratch;
        MergeRequest merge{.source = {checkpointCase("zero3-bf16-dp3")},
                           .destination = scratch / "it's $HOME; a.safetensors",
                           .optimizer = true,
                           .dtype = "bf16"};
        merge.write = {.sync = false, .replicas = ReplicaChoice::Mean, .memory = 1 << 30};
        const JobStatus status = waitForEnd(startJob({.merge = merge}).id);
        QVERIFY2(status.state == JobState::Finished, status.message.c_str());
        const std::string written = readFile(merge.destination);
        QCOMPARE(status.done, std::ssize(written));

        fs::remove(merge.destination);
        const std::string script =
            "PATH=" + shellQuoted(programPath().parent_path().string()) + "; " + commandLineOf(status.conversion);
        const CapturedOutput shell = runAndCapture({.arguments = {"sh", "-c", script}}, std::chrono::minutes(2));
        QVERIFY2(shell.status->succeeded(), shell.text.c_str());
        QVERIFY(readFile(merge.destination) == written);

        const JobStatus again = waitForEnd(startJob({.merge = merge}).id);
        QCOMPARE(again.state, JobState::Failed);
        VERIFY_CONTAINS(again.message, "exists");
        QCOMPARE(answer(JobsRequest{.forget = again.id}).jobs.front().id, status.id);
        VERIFY_CONTAINS(errorOf([] { answer(JobsRequest{.forget = ".."}); }), "no job");
    }

    void aKilledJobIsReportedAndPublishesNothing() {
        const Scratch scratch;
        writeZeros(scratch / "large.safetensors", {1 << 15, 1 << 14});
        const JobStatus job = startJob({.merge = MergeRequest{.source = {scratch / "large.safetensors"},
                                                              .destination = scratch / "out.safetensors"}});
        const Json process = parseJson(readFile(m_state / "shardscope/jobs" / job.id / "process.json"), "process.json");
        QVERIFY(signalProcess(fromJson<ProcessId>(process), SIGKILL));
        const JobStatus status = waitForEnd(job.id);
        QCOMPARE(status.state, JobState::Failed);
        VERIFY_CONTAINS(status.message, "ended without a result");
        QVERIFY(!fs::exists(scratch / "out.safetensors"));
    }

    void readsAJobOfVersionOneWithATornRecord() {
        fs::create_directories(m_state / "shardscope/jobs");
        m_state.copy(dataPath("serve/job-v1"), "shardscope/jobs/0");
        const JobStatus job = answer(JobsRequest{}).jobs.back();
        QCOMPARE(job.state, JobState::Running);
        QCOMPARE(job.done, 1024);
        QCOMPARE(commandLineOf(job.conversion), "shardscope reshape /data/run/global_step100 /data/run-dp6 --dp 6");
        VERIFY_CONTAINS(errorOf([] { answer(JobsRequest{.forget = "0"}); }), "still running");
    }

    void theMapAccountsForEveryByte_data() { addCases(); }
    void theMapAccountsForEveryByte() {
        QFETCH(QString, name);
        const CheckpointRef checkpoint{checkpointCase(name.toStdString())};
        const InspectReply summary = answer(InspectRequest{checkpoint});
        const ShardRowsReply rows = answer(ShardRowsRequest{checkpoint});
        Index total = 0;
        for (const MapStrip& strip :
             answer(ShardMapRequest{.checkpoint = checkpoint, .strips = 1024, .columns = 16}).strips) {
            QVERIFY(std::ranges::is_sorted(strip.edges) && strip.tensors.size() <= 2 * 16 + 2);
            for (const MapFile& file : strip.files)
                QCOMPARE(file.end - file.begin, static_cast<Index>(fs::file_size(fs::path(summary.path) / file.name)));
            QCOMPARE(strip.edges.empty() ? 0 : strip.edges.back() - strip.edges.front(), rows.rows[strip.row].bytes);
            total += rows.rows[strip.row].bytes;
        }
        QCOMPARE(total, summary.storedBytes);
        for (const RankLoad& rank : answer(RanksRequest{checkpoint}).ranks)
            total -= rank.bytes;
        QCOMPARE(total, 0);
    }

    void piecesLieWhereTheLiveOptimizersValuesAre_data() { addCases(); }
    void piecesLieWhereTheLiveOptimizersValuesAre() {
        QFETCH(QString, name);
        const CheckpointRef checkpoint{checkpointCase(name.toStdString())};
        const fs::path folder = answer(InspectRequest{checkpoint}).path;
        Index compared = 0;
        for (const std::string& tensor : answer(CatalogRequest{checkpoint}).names) {
            const TensorPiecesReply reply = answer(TensorPiecesRequest{checkpoint, tensor});
            const Index columns = reply.tensor.shape.empty() ? 1 : reply.tensor.shape.back();
            std::string gathered;
            for (const PieceInfo& piece : reply.pieces) {
                if (piece.role != "exp_avg" || piece.dtype != "float32" || piece.replica > 0 ||
                    reply.tensor.kind == "nameless")
                    continue;
                QCOMPARE(answer(PieceAtRequest{checkpoint, piece.row, piece.end - 1}).piece->elementBegin,
                         piece.elementBegin);
                gathered.resize(std::max<std::size_t>(gathered.size(), 4 * piece.elementEnd));
                Index offset = *piece.byteOffset;
                const FileHandle file = FileHandle::openToRead(folder / piece.file);
                for (auto box = piece.rectangles.begin(); box != piece.rectangles.end(); box += 4)
                    for (Index row = box[0]; row < box[0] + box[2]; ++row, offset += 4 * box[3])
                        gathered.replace(4 * (row * columns + box[1]), 4 * box[3], file.readAt(offset, 4 * box[3]));
            }
            if (gathered.empty())
                continue;
            QVERIFY2(gathered == storedBytes(fs::path(checkpoint.path).replace_filename("expected.safetensors"),
                                             "optimizer.exp_avg." + tensor),
                     tensor.c_str());
            ++compared;
        }
        QVERIFY(compared > 0 || name.startsWith("zero0") || name.startsWith("onebit") || name.startsWith("ort-lamb"));
    }

    void flowsCarryWhatTheTargetHolds() {
        const Scratch scratch;
        const ReshapeRequest reshape{
            .source = {checkpointCase("zero1-fp32-dp12")}, .destination = scratch / "out", .dp = 5};
        const PlanFlowReply plan = answer(PlanFlowRequest{{.reshape = reshape}, 5});
        QCOMPARE(plan.sources.size(), 4U);
        QCOMPARE(plan.sources.back().rankBegin, 9);
        answer(reshape);
        const RanksReply written = answer(RanksRequest{{reshape.destination}});
        QCOMPARE(plan.targets.size(), written.ranks.size());
        for (int rank = 0; rank < 5; ++rank) {
            Index unexplained = 0;
            for (const Index bytes : written.ranks[rank].bytesByRole)
                unexplained += bytes;
            for (const BandFlow& flow : plan.flows)
                unexplained -= flow.target == rank ? flow.bytes : 0;
            QCOMPARE(unexplained, 0);
            const Index latestFile = rank == 0 ? std::ssize(readFile(scratch / "out/latest")) : 0;
            QCOMPARE(plan.targets[rank].bytes, written.ranks[rank].bytes + latestFile);
        }
    }

    void aSaveFolderAndItsStepAreReadOnce() {
        CheckpointCache checkpoints;
        Task task;
        const fs::path save = checkpointCase("zero2-bf16-dp3");
        const auto layout = checkpoints.open({save}, task);
        QCOMPARE(checkpoints.open({save / "global_step3"}, task), layout);
    }

    void theCatalogComesInPages() {
        const CheckpointRef checkpoint{checkpointCase("moe-zero2-bf16-dp4-ep2")};
        const CatalogReply all = answer(CatalogRequest{checkpoint});
        QVERIFY(std::ranges::is_sorted(all.names, naturalLess));
        const CatalogReply page = answer(CatalogRequest{checkpoint, 5, 3});
        QCOMPARE(page.total, std::ssize(all.names));
        QCOMPARE(page.names, std::vector(all.names.begin() + 5, all.names.begin() + 8));
        QCOMPARE(page.layers, std::vector(all.layers.begin() + 5, all.layers.begin() + 8));
    }

    void identifiesPaths() {
        const Scratch scratch;
        const fs::path save = scratch.copy(checkpointCase("zero2-bf16-dp3"), "save");
        QCOMPARE(answer(IdentifyRequest{save / "global_step3"}).series, "");
        scratch.copy(save / "global_step3", "save/global_step10");
        QCOMPARE(answer(IdentifyRequest{save / "global_step3/"}).series, save.string());
        QCOMPARE(answer(IdentifyRequest{save / "global_step3/.."}).kind, PathKind::Series);
        replaceFile(scratch / "Run.JSON", "{}");
        QCOMPARE(answer(IdentifyRequest{scratch / "Run.JSON"}).kind, PathKind::Config);
        VERIFY_CONTAINS(errorOf([&] { answer(IdentifyRequest{scratch / "absent"}); }), "no such file");
        QCOMPARE(join(answer(ListFolderRequest{save}).folders, " "), "global_step3 global_step10");
    }
};

TEST_CLASS(TestServe)
#include "test_serve.moc"
