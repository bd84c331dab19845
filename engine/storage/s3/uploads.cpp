#include "engine/storage/s3/uploads.h"

#include "engine/support/fields.h"
#include "engine/support/task.h"
#include "engine/support/text.h"

namespace shardscope::s3 {
namespace {

/// S3 takes up to 10,000 parts of 5 MiB to 5 GiB.
constexpr Index mostParts = 10'000;
constexpr Index usualPartBytes = 8 << 20;
constexpr Index largestPartBytes = Index{5} << 30;
/// A small part counts as this much, which keeps the queue short.
constexpr Index leastCost = 256 << 10;

struct UploadRecord {
    std::string path;
    Index size = 0;
    std::string id;
    std::string mark;
    std::vector<Index> parts;
    std::vector<std::string> etags;
    SHARDSCOPE_FIELDS(path, size, id, mark, parts, etags)
};

} // namespace

Index partBytesOf(Index objectBytes) {
    if (objectBytes > mostParts * largestPartBytes)
        refuse("a file of {} is over S3's limit of {}", formatBytes(objectBytes),
               formatBytes(mostParts * largestPartBytes));
    return std::max(usualPartBytes, roundUp(ceilDiv(objectBytes, mostParts), 1 << 20));
}

class Uploads::Stream : public OutputStream {
public:
    Stream(Uploads& owner, File& file) : m_owner(owner), m_file(file), m_partBytes(partBytesOf(file.size)) {}

    void expectRewrite(Index offset, Index bytes) override {
        forEachPart(offset, bytes, [&](Index number, Index, Index count) { partOf(number).missing += count; });
    }

    void write(Index offset, std::span<const std::byte> data) override {
        forEachPart(offset, std::ssize(data), [&](Index number, Index begin, Index count) {
            std::unique_lock lock(m_mutex);
            Part& part = partOf(number);
            if (part.missing < count)
                fail("byte {} of s3://{} is written twice", begin, m_file.upload.path);
            if (!part.bytes)
                part.bytes.reset(new std::byte[sizeOf(number)]);
            lock.unlock();
            std::copy_n(data.data() + (begin - offset), count, part.bytes.get() + begin % m_partBytes);
            lock.lock();
            if ((part.missing -= count) == 0) {
                lock.unlock();
                m_owner.send(m_file, number, std::move(part.bytes), sizeOf(number));
            }
        });
    }

    void close(bool) override {
        if (m_file.size == 0)
            m_owner.send(m_file, 0, nullptr, 0);
    }

private:
    struct Part {
        Index missing = 0;
        std::shared_ptr<std::byte[]> bytes;
    };

    Index sizeOf(Index part) const { return std::min(m_partBytes, m_file.size - part * m_partBytes); }
    Part& partOf(Index number) { return m_parts.try_emplace(number, Part{sizeOf(number)}).first->second; }

    void forEachPart(Index offset, Index bytes, const std::function<void(Index, Index, Index)>& visit) const {
        if (offset < 0 || bytes > m_file.size - offset)
            fail("s3://{} ends before byte {}", m_file.upload.path, offset + bytes);
        for (Index at = offset, end = 0; at < offset + bytes; at = end) {
            end = std::min(offset + bytes, (at / m_partBytes + 1) * m_partBytes);
            visit(at / m_partBytes, at, end - at);
        }
    }

    Uploads& m_owner;
    File& m_file;
    Index m_partBytes;
    std::mutex m_mutex;
    std::map<Index, Part> m_parts;
};

Uploads::File& Uploads::obtain(const std::string& path, Index size) {
    const std::scoped_lock lock(m_mutex);
    const auto [entry, isNew] = m_files.try_emplace(path);
    File& file = entry->second;
    if (isNew) {
        file.size = size;
        file.upload.path = path;
        file.etags.resize(std::max<Index>(ceilDiv(size, partBytesOf(size)), 1));
    }
    if (file.size != size)
        fail("s3://{} was not prepared with {} bytes", path, size);
    return file;
}

std::unique_ptr<OutputStream> Uploads::create(const Location& file, Index size) {
    return std::make_unique<Stream>(*this, obtain(file.key(), size));
}

void Uploads::begin(File& file) {
    const std::scoped_lock lock(file.beginning);
    if (!file.upload.id.empty())
        return;
    Upload begun = m_client.beginUpload(file.upload.path);
    file.upload.id = std::move(begun.id);
    file.upload.mark = std::move(begun.mark);
}

void Uploads::send(File& file, Index part, std::shared_ptr<std::byte[]> bytes, Index count) {
    const Index cost = std::max(count, leastCost);
    std::unique_lock lock(m_mutex);
    m_sent.wait(lock, [&] { return m_sendingBytes == 0 || m_sendingBytes + cost <= m_memory; });
    if (m_failure)
        std::rethrow_exception(m_failure);
    m_sendingBytes += cost;
    m_senders.post([this, &file, part, bytes = std::move(bytes), count, cost]() mutable {
        std::unique_lock own(m_mutex);
        std::exception_ptr failure = m_failure;
        own.unlock();
        try {
            if (!failure) {
                begin(file);
                file.etags[part] =
                    m_client.uploadPart(file.upload, static_cast<int>(part + 1), std::span(bytes.get(), count));
            }
        } catch (...) {
            failure = std::current_exception();
        }
        bytes.reset();
        own.lock();
        m_failure = m_failure ? m_failure : failure;
        m_sendingBytes -= cost;
        m_sent.notify_all();
    });
}

void Uploads::waitForParts() {
    std::unique_lock lock(m_mutex);
    m_sent.wait(lock, [&] { return m_sendingBytes == 0; });
    if (m_failure)
        std::rethrow_exception(m_failure);
}

void Uploads::beginAll() {
    std::vector<File*> files;
    for (auto& [path, file] : m_files)
        files.push_back(&file);
    parallelFor(std::ssize(files), [&](Index at, int) { begin(*files[at]); }, distantRequests);
}

Json Uploads::describe(bool all) {
    waitForParts();
    std::vector<UploadRecord> records;
    for (const auto& [path, file] : m_files) {
        UploadRecord& record = records.emplace_back(UploadRecord{path, file.size, file.upload.id, file.upload.mark});
        for (Index part = 0; part < std::ssize(file.etags); ++part) {
            if (!file.etags[part].empty()) {
                record.parts.push_back(part);
                record.etags.push_back(file.etags[part]);
            }
        }
        if (!all && record.parts.empty())
            records.pop_back();
    }
    return toJson(records);
}

void Uploads::adopt(const Json& description) {
    for (const UploadRecord& record : fromJson<std::vector<UploadRecord>>(description)) {
        File& file = obtain(record.path, record.size);
        file.upload = {record.path, record.id, record.mark};
        for (std::size_t at = 0; at < record.parts.size(); ++at)
            file.etags.at(record.parts[at]) = record.etags.at(at);
    }
}

std::vector<std::string> Uploads::finish() {
    waitForParts();
    std::vector<std::string> paths;
    for (const auto& [path, file] : m_files) {
        if (std::ranges::count(file.etags, "") > 0)
            fail("not all of s3://{} was written", path);
        paths.push_back(path);
    }
    return paths;
}

void Uploads::complete(const std::string& path) {
    File& file = m_files.at(path);
    m_client.complete(file.upload, file.etags);
    file.upload.id.clear();
}

void Uploads::abort() try {
    std::unique_lock lock(m_mutex);
    // A part that arrived after the abort would be kept, and paid for.
    m_failure = std::make_exception_ptr(Error(Error::Kind::Cancelled, "cancelled"));
    m_sent.wait(lock, [&] { return m_sendingBytes == 0; });
    std::vector<const Upload*> open;
    for (const auto& [path, file] : m_files)
        if (!file.upload.id.empty())
            open.push_back(&file.upload);
    parallelFor(std::ssize(open), [&](Index at, int) { m_client.abort(*open[at]); }, distantRequests);
} catch (const std::exception&) {
    return; // The failure that led here is the one to report.
}

} // namespace shardscope::s3
