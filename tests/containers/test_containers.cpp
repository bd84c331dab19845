#include "engine/containers/crc32.h"
#include "engine/containers/pickle.h"
#include "engine/containers/safetensors_file.h"
#include "engine/containers/zip.h"
#include "kernels/convert.h"
#include "kernels/float16.h"
#include "tests/fixtures/testing.h"

#include <hwy/targets.h>

#include <numeric>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::string_view_literals;

namespace {

py::Value parsed(std::string_view bytes) {
    return py::parsePickle(bytes);
}

std::string safetensorsOf(const std::string& header, std::size_t dataBytes) {
    std::string file;
    appendLittle<Index>(file, std::ssize(header));
    return file + header + std::string(dataBytes, '\0');
}

} // namespace

class TestContainers : public QObject {
    Q_OBJECT

private slots:
    void scalarRoundingGoesToNearestEven() {
        using namespace kernels;
        QCOMPARE(toBfloat16(floatOfBits(0x3F808000)), 0x3F80);
        QCOMPARE(toBfloat16(floatOfBits(0x3F818000)), 0x3F82);
        QCOMPARE(toBfloat16(floatOfBits(0x3F808001)), 0x3F81);
        QVERIFY(std::isnan(fromBfloat16(toBfloat16(floatOfBits(0x7F800001)))));
        QCOMPARE(toFloat16(65519.F), 0x7BFF);
        QCOMPARE(toFloat16(65520.F), 0x7C00);
        QCOMPARE(toFloat16(0x1p-25F), 0);
        QCOMPARE(toFloat16(0x3p-25F), 2);
        QCOMPARE(fromFloat16(1), 0x1p-24F);
    }

    void everyInstructionSetConvertsLikeTheScalarCode() {
        using namespace kernels;
        std::vector<std::uint16_t> patterns(1 << 16);
        std::iota(patterns.begin(), patterns.end(), 0);
        // The inputs are every 16-bit value, and the floats at and around the ties of both formats.
        std::vector<float> floats;
        for (const std::uint32_t high : patterns)
            for (const std::uint32_t low : {0U, 0x0FFFU, 0x1000U, 0x1001U, 0x3000U, 0x7FFFU, 0x8000U, 0x8001U})
                floats.push_back(floatOfBits(high << 16 | low));
        for (const auto target : hwy::SupportedAndGeneratedTargets()) {
            hwy::SetSupportedTargetsForTest(target);
            const std::span in = std::span(patterns).subspan(1); // The start is misaligned and the end ragged.
            std::vector<float> wide(in.size());
            widenToFloats(true, in, wide.data());
            QVERIFY2(std::ranges::equal(wide, in, {}, bitsOfFloat,
                                        [](std::uint16_t v) { return bitsOfFloat(fromBfloat16(v)); }),
                     hwy::TargetName(target));
            widenToFloats(false, in, wide.data());
            QVERIFY2(std::ranges::equal(wide, in, {}, bitsOfFloat,
                                        [](std::uint16_t v) { return bitsOfFloat(fromFloat16(v)); }),
                     hwy::TargetName(target));
            const std::span values = std::span(floats).subspan(3);
            std::vector<std::uint16_t> narrow(values.size());
            narrowFloats(true, values, narrow.data());
            QVERIFY2(std::ranges::equal(narrow, values, {}, {}, toBfloat16), hwy::TargetName(target));
            narrowFloats(false, values, narrow.data());
            QVERIFY2(std::ranges::equal(narrow, values, {}, {}, toFloat16), hwy::TargetName(target));
        }
        hwy::SetSupportedTargetsForTest(0);
    }

    void crcsOfPartsCombine() {
        const auto crcOf = [](std::string_view text) { return crc32Of(std::as_bytes(std::span(text))); };
        QCOMPARE(crcOf("123456789"), 0xCBF43926U);
        QCOMPARE(combineCrc32(crcOf("1234"), crcOf("56789"), 5), 0xCBF43926U);
    }

    void aCallInAPickleIsOnlyData() {
        const Scratch scratch;
        const std::string command = "touch '" + (scratch / "ran").string() + "'";
        const py::Value call = parsed(py::writePickle(py::makeCall(py::makeGlobal("os", "system"), {command})));
        QCOMPARE(call.className(), "os.system");
        QCOMPARE(py::describe(call)["arguments"].array().front().string(), command);
        QVERIFY(!fs::exists(scratch / "ran"));
    }

    void memoEntriesAreReferences() {
        // A list is memoised empty, referred to, and only then filled.
        const py::Value pair = parsed("\x80\x02]q\x00h\x00K\x07"
                                      "a\x86."sv);
        QCOMPARE(toText(py::describe(pair)), "[[7],[7]]");
        QCOMPARE(pair.elements()[0].node(), pair.elements()[1].node());
    }

    void kindsSurviveARewrite() {
        const py::Value original = py::makeDict(
            {{1, py::makeTuple({true, 1, 1.0})}, {"big", Index{1} << 40}, {"list", py::makeList({-1, {}})}});
        const py::Value copy = parsed(py::writePickle(original));
        const py::Value& tuple = copy.items().front().second;
        QVERIFY(tuple.kind() == py::Kind::Tuple && copy["list"].kind() == py::Kind::List);
        QVERIFY(tuple.elements()[0].kind() == py::Kind::Bool && tuple.elements()[1].kind() == py::Kind::Int &&
                tuple.elements()[2].kind() == py::Kind::Float);
        QCOMPARE(copy["big"].integer(), Index{1} << 40);
    }

    void sharedTuplesKeepTheirValues() {
        py::List tuples;
        for (int index = 0; index < 600; ++index)
            tuples.push_back(py::makeTuple(py::List(index % 4, index % 150)));
        tuples.insert(tuples.end(), {py::makeTuple({1}), py::makeTuple({true}), py::makeTuple({1.0})});
        const py::Value original = py::makeList(tuples);
        const py::Value copy = parsed(py::writePickle(parsed(py::writePickle(original))));
        QCOMPARE(toText(py::describe(copy)), toText(py::describe(original)));
    }

    void everyCutOfAPickleIsRefused() {
        const std::string bytes = py::writePickle(py::makeOrderedDict({{"shape", py::makeSize({3, 400})}, {"x", 0.5}}));
        for (std::size_t size = 0; size < bytes.size(); ++size)
            VERIFY_CONTAINS(errorOf([&] { parsed(std::string_view(bytes).substr(0, size)); }), "cut short");
    }

    void zipDataIsAlignedWhereverTheArchiveStarts() {
        for (const Index base : {0, 1, 63, 1000})
            for (const Index bytes : {Index{5}, Index{5} << 30})
                QCOMPARE((base + 77 + std::ssize(zip::localHeader({"archive/data/0", false, 0, bytes, 77}, base))) % 64,
                         0);
    }

    void safetensorsMustTileItsData_data() {
        QTest::addColumn<QString>("offsets");
        QTest::addColumn<int>("bytes");
        QTest::addColumn<QString>("message");
        QTest::newRow("whole") << "[4,8]" << 8 << "";
        QTest::newRow("gap") << "[6,10]" << 10 << "follows a gap";
        QTest::newRow("overlap") << "[2,6]" << 6 << "overlaps another";
        QTest::newRow("wrong size") << "[4,12]" << 12 << "does not fit";
        QTest::newRow("cut") << "[4,8]" << 7 << "cut short";
        QTest::newRow("trailing") << "[4,8]" << 9 << "1 byte after its last tensor";
    }

    void safetensorsMustTileItsData() {
        QFETCH(QString, offsets);
        QFETCH(int, bytes);
        QFETCH(QString, message);
        const std::string file = safetensorsOf(
            R"({"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]},"b":{"dtype":"F16","shape":[2],"data_offsets":)" +
                offsets.toStdString() + "}}",
            bytes);
        const std::string error = errorOf([&] { readSafetensors(ByteSource(file)); });
        QCOMPARE(error.empty(), message.isEmpty());
        VERIFY_CONTAINS(error, message.toStdString());
    }
};

TEST_CLASS(TestContainers)
#include "test_containers.moc"
