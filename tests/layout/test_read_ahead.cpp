#include "engine/containers/zip.h"
#include "engine/layout/read_ahead.h"
#include "tests/fixtures/testing.h"

#include <fstream>
#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

constexpr Index recordBytes = 3 * ReadAhead::largestWindow + 5;
constexpr int records = 100;

Index readCallsSoFar() {
    std::ifstream counters("/proc/self/io");
    std::string name;
    Index count = 0;
    while (counters >> name >> count && name != "syscr:") {
    }
    return count;
}

std::string bytesAt(ReadAhead& reader, int record, Index offset, Index size) {
    std::string bytes(size, '\0');
    reader.read(0, record, offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
}

} // namespace

class TestReadAhead : public QObject {
    Q_OBJECT
    Scratch m_scratch;
    std::mt19937 m_random{1};
    std::string m_content;
    Layout m_layout;

private slots:
    void initTestCase() {
        m_content.resize(records * recordBytes);
        std::ranges::generate(m_content, [this] { return static_cast<char>(m_random()); });
        const fs::path path = m_scratch / "records";
        replaceFile(path, m_content);
        m_layout.files.push_back({.name = "records", .location = path, .stamp = stampOf(path)});
        for (int record = 0; record < records; ++record)
            m_layout.files.front().records.push_back({record * recordBytes, recordBytes});
    }

    void anyOrderGivesTheStoredBytes() {
        SourceFiles files(m_layout);
        ReadAhead reader(files);
        const auto below = [this](Index end) { return std::uniform_int_distribution<Index>(0, end - 1)(m_random); };
        for (int round = 0; round < 50'000; ++round) {
            const auto record = static_cast<int>(below(records));
            const Index offset = below(recordBytes);
            const Index size = std::min(1 + below(ReadAhead::largestWindow), recordBytes - offset);
            QVERIFY(bytesAt(reader, record, offset, size) == m_content.substr(record * recordBytes + offset, size));
        }
    }

    void aWindowDoesNotReachIntoTheNextRecord() {
        SourceFiles files(m_layout);
        ReadAhead reader(files);
        bytesAt(reader, 0, recordBytes - 100, 8);
        QVERIFY_THROWS_EXCEPTION(Error, bytesAt(reader, 0, recordBytes - 4, 8));
    }

    void neighboursShareASystemCallOnAnyNumberOfRanks() {
        constexpr int ranks = 2000;
        Layout layout = m_layout;
        layout.files.resize(ranks, layout.files.front());
        SourceFiles files(layout);
        ReadAhead reader(files);
        const Index before = readCallsSoFar();
        std::array<std::byte, 32> crumb{};
        for (Index offset = 0; offset < ReadAhead::windowBytesOf(layout); offset += 32)
            for (int record = 0; record < 3; ++record)
                for (FileId rank = 0; rank < ranks; ++rank)
                    reader.read(rank, record, offset, crumb);
        const Index calls = readCallsSoFar() - before;
        QVERIFY2(calls >= 3 * ranks && calls < 3 * ranks + 10, std::to_string(calls).c_str());
    }

    void closeZipHeadersShareASystemCall() {
        std::string archive;
        std::vector<zip::Entry> entries;
        for (int index = 0; index < 1000; ++index) {
            const Index bytes = index % 100 == 50 ? 100'000 : 4;
            entries.push_back({fmt::format("archive/data/{}", index), false, 0, bytes, std::ssize(archive)});
            archive += zip::localHeader(entries.back(), 0) + fmt::format("{:<{}}", index, bytes);
        }
        replaceFile(m_scratch / "archive", archive);
        const std::unique_ptr<Input> file = Location(m_scratch / "archive").open();
        const auto areFound = [&] {
            const auto holdsItsNumber = [&](const zip::Entry& entry, const zip::EntryStart& start) {
                const std::string number = fmt::format("{:<4}", entry.name.substr(entry.name.rfind('/') + 1));
                return archive.substr(start.dataOffset, 4) == number && (entry.bytes > 4 || start.content == number);
            };
            return std::ranges::equal(entries, zip::locate(ByteSource(*file), entries), holdsItsNumber);
        };
        const Index before = readCallsSoFar();
        QVERIFY(areFound());
        const Index calls = readCallsSoFar() - before;
        QVERIFY2(calls >= 11 && calls < 20, std::to_string(calls).c_str());
        std::ranges::shuffle(entries, m_random);
        QVERIFY(areFound());
    }
};

TEST_CLASS(TestReadAhead)
#include "test_read_ahead.moc"
