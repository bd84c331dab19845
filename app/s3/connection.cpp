#include "app/s3/connection.h"

#include "app/s3/text.h"

#include <aws/auth/credentials.h>
#include <aws/common/uri.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_client.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>
#include <utility>

namespace shardscope::s3 {
namespace {

constexpr unsigned mostThreads = 8;
constexpr unsigned mostConnections = 128;
/// A read from this size on goes through the library's pool of buffers, whose parts hold the engine's largest request.
/// Any other body lies in a buffer that grows by doubling.
constexpr std::size_t smallestPooledRead = 256 << 10;
constexpr std::uint64_t pooledPartBytes = 4 << 20;

[[noreturn]] void failToSetUp(std::string_view what) {
    throw StorageFailure(fmt::format("cannot set up {}: {}", what, aws_error_str(aws_last_error())));
}

template <class T>
T* required(T* made, std::string_view what) {
    if (made == nullptr)
        failToSetUp(what);
    return made;
}

aws_tls_ctx* makeTls(const std::string& caBundle) {
    aws_tls_ctx_options options{};
    aws_tls_ctx_options_init_default_client(&options, aws_default_allocator());
    if (!caBundle.empty() &&
        aws_tls_ctx_options_override_default_trust_store_from_path(&options, nullptr, caBundle.c_str()) != 0)
        failToSetUp("the certificates of " + caBundle);
    aws_tls_ctx* tls = aws_tls_client_ctx_new(aws_default_allocator(), &options);
    aws_tls_ctx_options_clean_up(&options);
    return required(tls, "TLS");
}

/// Without this check, every request would be tried many times before it failed with a vague error.
void requireCredentials(aws_credentials_provider* provider) {
    const auto found = std::make_shared<std::promise<bool>>();
    const auto answer = [](aws_credentials* credentials, int, void* data) {
        const auto promise = *static_cast<decltype(found)*>(data);
        promise->set_value(credentials != nullptr);
    };
    auto shared = found;
    if (aws_credentials_provider_get_credentials(provider, answer, &shared) != 0 || !found->get_future().get())
        throw StorageFailure(
            "no credentials for the object store were found. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; or SHARDSCOPE_S3_ANONYMOUS=true for a public bucket");
}

/// The library's threads fill this in. It passes on only the attempt that counts.
struct Exchange {
    std::span<std::byte> into;
    Response response;
    std::promise<void> finished;

    void takeHeaders(const aws_http_headers* headers) {
        for (std::size_t at = 0; headers != nullptr && at < aws_http_headers_count(headers); ++at) {
            aws_http_header header{};
            aws_http_headers_get_index(headers, at, &header);
            std::string name(textOf(header.name));
            std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
            response.headers[name] = textOf(header.value);
        }
    }

    static int onHeaders(aws_s3_meta_request*, const aws_http_headers* headers, int, void* self) {
        static_cast<Exchange*>(self)->takeHeaders(headers);
        return AWS_OP_SUCCESS;
    }

    static int onBody(aws_s3_meta_request*, const aws_byte_cursor* body, std::uint64_t, void* data) {
        Exchange& self = *static_cast<Exchange*>(data);
        if (self.into.empty())
            self.response.body += textOf(*body);
        else if (self.response.bodyBytes + body->len <= self.into.size())
            std::memcpy(self.into.data() + self.response.bodyBytes, body->ptr, body->len);
        self.response.bodyBytes += static_cast<Index>(body->len);
        return AWS_OP_SUCCESS;
    }

    static void onFinish(aws_s3_meta_request*, const aws_s3_meta_request_result* result, void* data) {
        Exchange& self = *static_cast<Exchange*>(data);
        self.response.status = result->response_status;
        if (result->error_code != AWS_ERROR_SUCCESS)
            self.response.problem = aws_error_str(result->error_code);
        self.takeHeaders(result->error_response_headers);
        if (result->error_response_body != nullptr)
            self.response.body = textOf(aws_byte_cursor_from_buf(result->error_response_body));
        // The waiting thread destroys the exchange as soon as it wakes.
        std::promise(std::move(self.finished)).set_value();
    }
};

using Message = std::unique_ptr<aws_http_message, decltype(&aws_http_message_release)>;

Message messageOf(const Request& request, const aws_uri& bucket) {
    const std::size_t slash = std::min(request.path.find('/'), request.path.size());
    std::string target = std::string(textOf(bucket.path)) + encodedPath(request.path.substr(slash));
    target += target.empty() ? "/" : "";
    for (char separator = '?'; const auto& [name, value] : request.query)
        target += fmt::format("{}{}={}", std::exchange(separator, '&'), name, encodedParameter(value));
    Fields headers = request.headers;
    headers.emplace_back("Host", textOf(bucket.authority));
    if (request.method[0] == 'P')
        headers.emplace_back("Content-Length", std::to_string(request.body.size()));

    Message message(aws_http_message_new_request(aws_default_allocator()), aws_http_message_release);
    aws_http_message_set_request_method(message.get(), cursorOf(request.method));
    aws_http_message_set_request_path(message.get(), cursorOf(target));
    for (const auto& [name, value] : headers)
        aws_http_message_add_header(message.get(), {cursorOf(name), cursorOf(value)});
    return message;
}

} // namespace

Connection::Connection() {
    aws_allocator* allocator = aws_default_allocator();
    aws_s3_library_init(allocator);
    m_settings = Settings::read();
    const auto threads = static_cast<std::uint16_t>(std::min(std::thread::hardware_concurrency(), mostThreads));
    aws_event_loop_group* loops = required(aws_event_loop_group_new_default(allocator, threads, nullptr), "threads");
    const aws_host_resolver_default_options names{.max_entries = 16, .el_group = loops};
    const aws_client_bootstrap_options sockets{.event_loop_group = loops,
                                               .host_resolver = aws_host_resolver_new_default(allocator, &names)};
    aws_client_bootstrap* bootstrap = required(aws_client_bootstrap_new(allocator, &sockets), "connections");
    aws_tls_ctx* tls = makeTls(m_settings.caBundle);

    const aws_credentials_provider_chain_default_options chain{.bootstrap = bootstrap, .tls_ctx = tls};
    m_credentials = required(m_settings.isAnonymous ? aws_credentials_provider_new_anonymous(allocator, nullptr)
                                                    : aws_credentials_provider_new_chain_default(allocator, &chain),
                             "credentials");
    requireCredentials(m_credentials);

    // The standard strategy has one allowance for all requests, which a single fault under many readers would use up.
    const aws_exponential_backoff_retry_options backoff{
        .el_group = loops, .max_retries = static_cast<size_t>(m_settings.attempts - 1), .backoff_scale_factor_ms = 100};
    aws_tls_connection_options secure{};
    aws_tls_connection_options_init_from_ctx(&secure, tls);
    aws_signing_config_aws signing{};
    aws_s3_init_default_signing_config(&signing, cursorOf(m_settings.region), m_credentials);
    const aws_s3_client_config config{.max_active_connections_override = mostConnections,
                                      .region = cursorOf(m_settings.region),
                                      .client_bootstrap = bootstrap,
                                      .tls_mode = AWS_MR_TLS_ENABLED,
                                      .tls_connection_options = &secure,
                                      .signing_config = &signing,
                                      .part_size = pooledPartBytes,
                                      .throughput_target_gbps = 100,
                                      .retry_strategy =
                                          aws_retry_strategy_new_exponential_backoff(allocator, &backoff)};
    m_client = required(aws_s3_client_new(allocator, &config), "the client of the object store");
}

Response Connection::send(const Request& request) {
    const std::string bucket = request.path.substr(0, request.path.find('/'));
    std::unique_lock lock(m_mutex);
    const std::string region = m_regions.try_emplace(bucket, m_settings.region).first->second;
    lock.unlock();
    Response response = sendTo(region, request);
    if (response.status != 301 && response.status != 400)
        return response;
    std::string actual = response.headers["x-amz-bucket-region"];
    if (actual.empty())
        actual = XmlElement::parse(response.body)["Region"];
    // The region becomes part of a host's name.
    if (actual.empty() || actual == region ||
        actual.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos)
        return response;
    lock.lock();
    m_regions[bucket] = actual;
    lock.unlock();
    return sendTo(actual, request);
}

Response Connection::sendTo(const std::string& region, const Request& request) const {
    const std::string url = m_settings.urlOf(request.path.substr(0, request.path.find('/')), region);
    const aws_byte_cursor urlText = cursorOf(url);
    aws_uri bucket{};
    if (aws_uri_init_parse(&bucket, aws_default_allocator(), &urlText) != 0)
        failToSetUp("a connection to " + url);
    const std::unique_ptr<aws_uri, decltype(&aws_uri_clean_up)> parsed(&bucket, aws_uri_clean_up);
    const Message message = messageOf(request, bucket);
    aws_signing_config_aws signing{};
    aws_s3_init_default_signing_config(&signing, cursorOf(region), m_credentials);

    const bool isPooled = request.into.size() >= smallestPooledRead;
    Exchange exchange{request.into};
    const std::future<void> finished = exchange.finished.get_future();
    const aws_s3_meta_request_options options{
        .type = isPooled ? AWS_S3_META_REQUEST_TYPE_GET_OBJECT : AWS_S3_META_REQUEST_TYPE_DEFAULT,
        .operation_name = cursorOf(isPooled ? "" : request.operation),
        .signing_config = &signing,
        .message = message.get(),
        .request_body = aws_byte_cursor_from_array(request.body.data(), request.body.size()),
        .user_data = &exchange,
        .headers_callback = Exchange::onHeaders,
        .body_callback = Exchange::onBody,
        .finish_callback = Exchange::onFinish,
        .endpoint = &bucket};
    aws_s3_meta_request* sent = required(aws_s3_client_make_meta_request(m_client, &options), "a request to " + url);
    finished.wait();
    aws_s3_meta_request_release(sent);
    return std::move(exchange.response);
}

} // namespace shardscope::s3
