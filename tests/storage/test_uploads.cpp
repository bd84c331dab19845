// S3's limits on parts, at sizes that no test could send to a real server.

#include "engine/storage/s3/uploads.h"
#include "tests/fixtures/testing.h"

using namespace shardscope;
using namespace shardscope::testing;

class TestUploads : public QObject {
    Q_OBJECT

private slots:
    void partsStayWithinTheLimitsOfS3() {
        constexpr Index mebibyte = 1 << 20;
        constexpr Index largest = 10'000 * 5120 * mebibyte;
        for (const Index bytes :
             {Index{0}, Index{1}, 80'000 * mebibyte, 80'000 * mebibyte + 1, Index{1} << 42, largest}) {
            const Index part = s3::partBytesOf(bytes);
            QVERIFY(part >= 5 * mebibyte && part <= 5120 * mebibyte && ceilDiv(bytes, part) <= 10'000);
        }
        VERIFY_CONTAINS(errorOf([&] { s3::partBytesOf(largest + 1); }), "over S3's limit");
    }
};

TEST_CLASS(TestUploads)
#include "test_uploads.moc"
