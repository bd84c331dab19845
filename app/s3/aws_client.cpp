// This turns the store's requests into those of S3's REST API, and their answers into values or failures.

#include "app/s3/connection.h"
#include "app/s3/text.h"
#include "engine/storage/s3/client.h"

#include <aws/cal/hash.h>
#include <aws/common/date_time.h>
#include <aws/common/encoding.h>

#include <array>
#include <random>

namespace shardscope::s3 {
namespace {

constexpr const char* markHeader = "x-amz-meta-shardscope-upload";

std::string errorCodeOf(const Response& response) {
    return response.problem.empty() ? "" : XmlElement::parse(response.body)["Code"];
}

/// Every store refuses a body that does not match this header, and a bucket with Object Lock requires it.
Fields checksumOf(std::span<const std::byte> body) {
    std::array<std::uint8_t, AWS_MD5_LEN> digest{};
    std::array<std::uint8_t, 32> text{};
    aws_byte_buf digestBuffer = aws_byte_buf_from_empty_array(digest.data(), digest.size());
    aws_byte_buf textBuffer = aws_byte_buf_from_empty_array(text.data(), text.size());
    const aws_byte_cursor input = aws_byte_cursor_from_array(body.data(), body.size());
    const aws_byte_cursor hashed = aws_byte_cursor_from_array(digest.data(), digest.size());
    if (aws_md5_compute(aws_default_allocator(), &input, &digestBuffer, 0) != 0 ||
        aws_base64_encode(&hashed, &textBuffer) != 0)
        throw StorageFailure(fmt::format("cannot compute a checksum: {}", aws_error_str(aws_last_error())));
    return {{"Content-MD5", std::string(textOf(aws_byte_cursor_from_buf(&textBuffer)))}};
}

Index secondsOf(const std::string& time) {
    aws_date_time parsed{};
    const aws_byte_cursor text = cursorOf(time);
    return aws_date_time_init_from_str_cursor(&parsed, &text, AWS_DATE_FORMAT_ISO_8601) == 0 ? parsed.timestamp : 0;
}

class AwsClient : public Client {
public:
    std::optional<Page> list(const ListRequest& wanted) override {
        const std::string bucket = wanted.prefix.substr(0, wanted.prefix.find('/'));
        const auto keyOf = [&](const std::string& path) { return path.substr(bucket.size() + 1); };
        // XML cannot hold every character that a key can.
        Request request{"ListObjectsV2",
                        "GET",
                        bucket,
                        {{"list-type", "2"},
                         {"encoding-type", "url"},
                         {"max-keys", std::to_string(wanted.most)},
                         {"prefix", keyOf(wanted.prefix)}}};
        if (!wanted.recursive)
            request.query.emplace_back("delimiter", "/");
        if (!wanted.continuation.empty())
            request.query.emplace_back("continuation-token", wanted.continuation);
        else if (!wanted.startAfter.empty())
            request.query.emplace_back("start-after", keyOf(wanted.startAfter));
        const Response response = m_connection.send(request);
        if (errorCodeOf(response) == "AccessDenied")
            return std::nullopt;
        const XmlElement result = resultOf(response, "ListBucketResult", "list", wanted.prefix);
        const bool isEncoded = result["EncodingType"] == "url";
        const auto pathOf = [&](const std::string& key) { return bucket + '/' + (isEncoded ? decodedKey(key) : key); };
        Page page;
        for (const XmlElement& entry : result.children) {
            if (entry.name == "Contents")
                page.objects.push_back({pathOf(entry["Key"]), std::atoll(entry["Size"].c_str()),
                                        secondsOf(entry["LastModified"]), entry["ETag"]});
            else if (entry.name == "CommonPrefixes")
                page.folders.push_back(pathOf(entry["Prefix"]));
        }
        if (result["IsTruncated"] == "true" && (page.continuation = result["NextContinuationToken"]).empty())
            failTo("list", wanted.prefix, "the server cut the list short, and does not say where it goes on");
        return page;
    }

    void read(const Object& object, Index offset, std::span<std::byte> into) override {
        const std::string range = fmt::format("{}-{}", offset, offset + std::ssize(into) - 1);
        Response response = m_connection.send(
            {"GetObject", "GET", object.path, {}, {{"Range", "bytes=" + range}, {"If-Match", object.etag}}, {}, into});
        // The ETag of the answer tells on a server that ignores the condition.
        const std::string& etag = response.headers["etag"];
        if (response.status == 412 || (response.problem.empty() && !etag.empty() && etag != object.etag))
            throw StorageFailure(fmt::format("s3://{} changed while it was being read", object.path));
        if (errorCodeOf(response) == "NoSuchKey")
            throw StorageFailure(fmt::format("s3://{} vanished while it was being read", object.path));
        require(response, "read", object.path);
        const bool isAll = offset == 0 && std::ssize(into) == object.size;
        if (response.bodyBytes != std::ssize(into) ||
            !(isAll || response.headers["content-range"].starts_with("bytes " + range + '/')))
            failTo("read", object.path, "the server sent other bytes than " + range);
    }

    std::optional<std::string> get(const std::string& path) override {
        Response response = m_connection.send({"GetObject", "GET", path});
        if (errorCodeOf(response) == "NoSuchKey")
            return std::nullopt;
        require(response, "read", path);
        return std::move(response.body);
    }

    bool put(const std::string& path, std::string_view content, bool onlyIfAbsent) override {
        const auto body = std::as_bytes(std::span(content));
        Request request{"PutObject", "PUT", path, {}, checksumOf(body), body};
        if (onlyIfAbsent)
            request.headers.emplace_back("If-None-Match", "*");
        const Response response = m_connection.send(request);
        if (onlyIfAbsent && (response.status == 412 || response.status == 409))
            return false;
        require(response, "write", path);
        return true;
    }

    void remove(const std::string& path) override {
        if (const Response response = m_connection.send({"DeleteObject", "DELETE", path}); response.status != 404)
            require(response, "delete", path);
    }

    Upload beginUpload(const std::string& path) override {
        std::random_device random;
        const std::string mark = fmt::format("{:08x}{:08x}", random(), random());
        const Response response =
            m_connection.send({"CreateMultipartUpload", "POST", path, {{"uploads", ""}}, {{markHeader, mark}}});
        return {path, resultOf(response, "InitiateMultipartUploadResult", "write", path)["UploadId"], mark};
    }

    std::string uploadPart(const Upload& upload, int number, std::span<const std::byte> bytes) override {
        Response response = m_connection.send({"UploadPart",
                                               "PUT",
                                               upload.path,
                                               {{"partNumber", std::to_string(number)}, {"uploadId", upload.id}},
                                               checksumOf(bytes),
                                               bytes});
        require(response, "write", upload.path);
        return response.headers["etag"];
    }

    void complete(const Upload& upload, const std::vector<std::string>& etags) override {
        std::string parts = R"(<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">)";
        for (int number = 0; const std::string& etag : etags)
            parts += fmt::format("<Part><ETag>{}</ETag><PartNumber>{}</PartNumber></Part>", etag, ++number);
        parts += "</CompleteMultipartUpload>";
        const Response response = m_connection.send({"CompleteMultipartUpload",
                                                     "POST",
                                                     upload.path,
                                                     {{"uploadId", upload.id}},
                                                     {{"Content-Type", "application/xml"}},
                                                     std::as_bytes(std::span(parts))});
        // An attempt whose answer was lost may have done the work.
        if (errorCodeOf(response) != "NoSuchUpload" ||
            m_connection.send({"HeadObject", "HEAD", upload.path}).headers[markHeader] != upload.mark)
            resultOf(response, "CompleteMultipartUploadResult", "write", upload.path);
    }

    void abort(const Upload& upload) override {
        const Response response =
            m_connection.send({"AbortMultipartUpload", "DELETE", upload.path, {{"uploadId", upload.id}}});
        if (response.status != 404)
            require(response, "abort the upload of", upload.path);
    }

private:
    [[noreturn]] static void failTo(std::string_view verb, const std::string& path, const std::string& reason) {
        throw StorageFailure(fmt::format("cannot {} s3://{}: {}", verb, path, reason));
    }

    /// Only the code and the message of an error are shown, because its other fields repeat keys and tokens.
    void require(const Response& response, std::string_view verb, const std::string& path) const {
        if (response.problem.empty())
            return;
        const XmlElement error = XmlElement::parse(response.body);
        const Settings& settings = m_connection.settings();
        failTo(verb, path,
               !error["Code"].empty()
                   ? fmt::format("{} ({})", error["Message"], error["Code"])
                   : fmt::format("{} {}: {}", settings.endpoint.empty() ? "AWS" : settings.endpoint,
                                 response.status == 0 ? "gave no answer" : fmt::format("answered {}", response.status),
                                 response.problem));
    }

    XmlElement resultOf(const Response& response, std::string_view name, std::string_view verb,
                        const std::string& path) const {
        require(response, verb, path);
        XmlElement result = XmlElement::parse(response.body);
        if (result.name != name)
            failTo(verb, path, "the server's answer is not S3's");
        return result;
    }

    Connection m_connection;
};

} // namespace
} // namespace shardscope::s3

shardscope::s3::Client* shardscopeConnectS3() {
    return new shardscope::s3::AwsClient;
}
