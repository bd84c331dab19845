#pragma once

#include "app/s3/settings.h"
#include "engine/support/arithmetic.h"

#include <map>
#include <mutex>
#include <span>
#include <vector>

struct aws_credentials_provider;
struct aws_s3_client;

namespace shardscope::s3 {

using Fields = std::vector<std::pair<std::string, std::string>>;

struct Request {
    /// This is S3's name for it, such as "GetObject".
    const char* operation = nullptr;
    const char* method = nullptr;
    /// The path is a bucket, and then perhaps a slash and a key.
    std::string path;
    Fields query;
    Fields headers;
    std::span<const std::byte> body;
    /// If this is given, the body of a success goes here.
    std::span<std::byte> into;
};

struct Response {
    int status = 0;
    /// The names are in lower case.
    std::map<std::string, std::string> headers;
    std::string body;
    Index bodyBytes = 0;
    /// The library says this if the request failed, with or without an answer.
    std::string problem;
};

/// Signs, sends and retries requests with aws-c-s3. It is never destroyed, as its threads run until the process ends.
class Connection {
public:
    Connection();
    /// Any thread may call this. It follows a bucket to its region.
    Response send(const Request& request);
    const Settings& settings() const { return m_settings; }

private:
    Response sendTo(const std::string& region, const Request& request) const;

    Settings m_settings;
    aws_credentials_provider* m_credentials = nullptr;
    aws_s3_client* m_client = nullptr;
    std::mutex m_mutex;
    std::map<std::string, std::string> m_regions;
};

} // namespace shardscope::s3
