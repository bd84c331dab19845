// What every store must do, so that formats and conversions can rely on it.

#include "engine/conversion/destination.h"
#include "engine/storage/memory_store.h"
#include "tests/fixtures/testing.h"

#include <set>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

void put(const Location& file, std::string_view content) {
    const std::unique_ptr<OutputStream> stream = file.store().create(file, std::ssize(content));
    const std::size_t half = content.size() / 2;
    stream->write(static_cast<Index>(half), std::as_bytes(std::span(content.substr(half))));
    stream->write(0, std::as_bytes(std::span(content.substr(0, half))));
    stream->close(false);
}

std::string namesIn(const Location& folder) {
    std::set<std::string> names;
    for (const FolderEntry& entry : folder.listIfReadable())
        if (!entry.name.starts_with('.'))
            names.insert(entry.name + (entry.isFolder ? "/" : ""));
    std::string text;
    for (const std::string& name : names)
        text += name + ' ';
    return text;
}

} // namespace

class TestStores : public QObject {
    Q_OBJECT
    std::optional<Scratch> m_scratch;
    Location m_root;

private slots:
    void initTestCase_data() {
        QTest::addColumn<bool>("inMemory");
        QTest::newRow("local") << false;
        QTest::newRow("memory") << true;
    }

    void init() {
        QFETCH_GLOBAL(bool, inMemory);
        m_root = inMemory ? std::make_shared<MemoryStore>()->root() : Location(m_scratch.emplace().path());
    }

    void filesAreListedAndReadByRange() {
        put(m_root / "a/b.txt", "0123456789");
        put(m_root / "a/b/c", "");
        put(m_root / "a.json", "{}");
        QCOMPARE(namesIn(m_root), "a.json a/ ");
        QCOMPARE(namesIn(m_root / "a"), "b.txt b/ ");
        QVERIFY((m_root / "a/b/c").isFile() && (m_root / "a/b").isFolder() && !(m_root / "a/b.t").exists());
        const std::unique_ptr<Input> input = (m_root / "a/b.txt").open();
        QCOMPARE(input->readString(3, 4), "3456");
        VERIFY_CONTAINS(errorOf([&] { input->readString(8, 3); }), "ends before byte 11");
        VERIFY_CONTAINS(errorOf([&] { (m_root / "a/b.txt").readBytes(9); }), "over the limit");
        VERIFY_CONTAINS(errorOf([&] { (m_root / "none").open(); }), "cannot open");
        VERIFY_CONTAINS(errorOf([&] { (m_root / "none").list(); }), "cannot list");
    }

    void anOpenFileKeepsItsVersion() {
        put(m_root / "file", "old");
        const std::unique_ptr<Input> input = (m_root / "file").open();
        put(m_root / "file", "new");
        QCOMPARE(input->readString(0, 3), "old");
        QVERIFY(input->stamp() != (m_root / "file").stamp());
    }

    void textIsTheSameHoweverItWasSaved() {
        using namespace std::string_literals;
        for (const std::string& bytes : {"\"\xC3\xA9\""s, "\xEF\xBB\xBF\"\xC3\xA9\""s, "\xFF\xFE\"\0\xE9\0\"\0"s}) {
            put(m_root / "text", bytes);
            QCOMPARE((m_root / "text").readJson().string(), "\xC3\xA9");
        }
    }

    void anOutputAppearsOnlyWhenItIsCommitted() {
        const Location destination = m_root / "out";
        put(m_root.store().beginOutput(destination, {})->location() / "file", "dropped");
        QCOMPARE(namesIn(m_root), "");
        const std::unique_ptr<Output> output = m_root.store().beginOutput(destination, {});
        put(output->location() / "file", "kept");
        QVERIFY(!destination.exists());
        output->commit(nullptr, false);
        QCOMPARE((destination / "file").readBytes(), "kept");
        QCOMPARE(m_root.store().obstaclesAt(destination, 1, false).at(0).code, "destination_exists");
        QVERIFY(m_root.store().obstaclesAt(destination, 1, true).empty());
    }

    void onlyTheCheckpointIsReplacedAndOnlyOnRequest() {
        const Location destination = m_root / "out";
        for (const char* name : {"__0_0.distcp", "__1_0.distcp", ".metadata", "notes.txt"})
            put(destination / name, "old");
        const auto write = [&](const ReplacementRule& rule) {
            const std::unique_ptr<Output> output = m_root.store().beginOutput(destination, {});
            for (const char* name : {"__0_0.distcp", ".metadata"})
                put(output->location() / name, "new");
            output->commit(rule, false);
        };
        VERIFY_CONTAINS(errorOf([&] { write(nullptr); }), "appeared while");
        QCOMPARE((destination / ".metadata").readBytes(), "old");
        write(replacingCheckpoint(std::nullopt));
        QCOMPARE(namesIn(destination), "__0_0.distcp notes.txt ");
        QCOMPARE((destination / ".metadata").readBytes(), "new");
    }
};

TEST_CLASS(TestStores)
#include "test_stores.moc"
