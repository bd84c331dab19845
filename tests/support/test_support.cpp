#include "engine/support/finding.h"
#include "engine/support/printable.h"
#include "engine/support/task.h"
#include "engine/support/text.h"
#include "tests/fixtures/testing.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <thread>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::string_literals;

class TestSupport : public QObject {
    Q_OBJECT
private slots:
    void jsonAsPeopleWriteIt() {
        const Json json = parseJson(
            decodeText("\xEF\xBB\xBF{\r\n// size\r\n\"a\": 1, \"a\": 5e8, \"b\": [0.1, NaN, -Infinity,],}"), "x");
        QCOMPARE(json["a"].integer(), 500'000'000);
        QVERIFY(json["b"].array()[0].number() == 0.1);
        QCOMPARE(toText(json["b"]), R"([0.1,"nan","-inf"])"s);
        QCOMPARE(parseJson(decodeText("\xFF\xFE[\0\x34\0\x32\0]\0"s), "UTF-16").array()[0].integer(), 42);
    }

    void jsonErrorsSayWhere() {
        VERIFY_CONTAINS(errorOf([] { parseJson("{\n\"a\" 1}", "config.json"); }), "config.json:2:");
        VERIFY_CONTAINS(errorOf([] { parseJson(std::string(100'000, '['), "x"); }), "limit of 200");
        VERIFY_CONTAINS(errorOf([] { fromJson<Finding>(parseJson(R"({"rank": "two"})", "x")); }),
                        "rank: expected an integer");
    }

    void structsTravelAsJson() {
        const Json json = toJson(Finding{.severity = Severity::Warning, .tensors = {"w"}, .elementBegin = 7});
        QCOMPARE(json["severity"].string(), "warning"s);
        QCOMPARE(json["element_begin"].integer(), 7);
        QVERIFY(json["rank"].isNull());
        QVERIFY(toJson(fromJson<Finding>(json)) == json);
    }

    void sizes() {
        QCOMPARE(parseBytes("5GB"), 5'000'000'000);
        QCOMPARE(parseBytes("1.5 kib"), 1536);
        QCOMPARE(parseBytes("64M"), 64 << 20);
        VERIFY_CONTAINS(errorOf([] { parseBytes("12 apples"); }), "not a size");
        QCOMPARE(formatBytes(1536), "1.50 KiB"s);
        QCOMPARE(formatCount(-123456), "-123,456"s);
    }

    void textStaysText() {
        QCOMPARE(printable("a\x1b[2J\xC2\x9B\xFF"), "a\\x1b[2J\\x9b\xEF\xBF\xBD"s);
        QCOMPARE(shellQuoted("it's $HOME"), R"('it'\''s $HOME')"s);
        QVERIFY(naturalLess("layers.2", "layers.10"));
    }

    void onlyOurOwnLineBreaksAreShown() {
        QCOMPARE(printable("a\n\xE2\x80\xAE\xE2\x80\xA8\xC3\xA9"), "a\\x0a\\u202e\\u2028\xC3\xA9"s);
        const Json name("\x7F\xE2\x81\xA6");
        QCOMPARE(printableJson(toText(name)), R"("\u007f\u2066")"s);
        QCOMPARE(printableMessage(Error(Error::Kind::Input, "a\nb")), "a\\x0ab"s);
        const MultilineError error(Error::Kind::Input, {"lost:", "  a\nb", "  c", "Restore it."});
        QCOMPARE(printableMessage(error), "lost:\n  a\\x0ab\n  c\nRestore it."s);
        QCOMPARE(std::string(error.what()), "lost: a\nb; c. Restore it."s);
    }

    void aLeaseIsWaitedForAndAPipeIsNot() {
        const Scratch scratch;
        QCOMPARE(::mkfifo((scratch / "pipe").c_str(), 0600), 0);
        VERIFY_CONTAINS(errorOf([&] { readFile(scratch / "pipe"); }), "not a regular file");

        replaceFile(scratch / "leased", "content");
        const FileHandle holder = FileHandle::openToWrite(scratch / "leased");
        std::signal(SIGIO, SIG_IGN);
        if (::fcntl(holder.descriptor(), F_SETLEASE, F_WRLCK) != 0)
            QSKIP("this file system grants no leases");
        // Like a file server, this thread gives the lease up a little after it is asked to.
        const std::jthread server([&](const std::stop_token& stop) {
            while (::fcntl(holder.descriptor(), F_GETLEASE) == F_WRLCK && !stop.stop_requested())
                std::this_thread::sleep_for(std::chrono::milliseconds(20));
            ::fcntl(holder.descriptor(), F_SETLEASE, F_UNLCK);
        });
        QCOMPARE(errorOf([&] { readFile(scratch / "leased"); }), ""s);
    }

    void parallelWorkStopsAtTheFirstError() {
        constexpr Index items = 2000;
        for (const int workers : {1, 4}) {
            std::atomic<Index> started = 0;
            const auto work = [&](Index item, int) {
                ++started;
                if (item == 5)
                    fail("item 5 failed");
                std::this_thread::sleep_for(std::chrono::milliseconds(5));
            };
            QCOMPARE(errorOf([&] { parallelFor(items, work, workers); }), "item 5 failed"s);
            QVERIFY2(workers == 1 ? started == 6 : started < items / 2, std::to_string(started).c_str());
        }
    }

    void aCancelledTaskStopsAtItsNextStep() {
        Task task;
        task.advance(1);
        task.cancel();
        QCOMPARE(errorOf([&] { task.advance(1); }), "cancelled"s);
    }
};

TEST_CLASS(TestSupport)
#include "test_support.moc"
