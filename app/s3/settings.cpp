#include "app/s3/settings.h"

#include "engine/support/error.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>
#include <strings.h>

#include <algorithm>
#include <memory>

namespace shardscope::s3 {
namespace {

/// With the library's growing pauses, these attempts outlast a fault of about ten seconds.
constexpr int defaultAttempts = 9;

using String = std::unique_ptr<aws_string, decltype(&aws_string_destroy)>;

String owned(aws_string* string) {
    return {string, aws_string_destroy};
}

String stringOf(const std::string& text) {
    return owned(aws_string_new_from_c_str(aws_default_allocator(), text.c_str()));
}

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

std::string firstOf(std::initializer_list<std::string> values) {
    const auto* found = std::ranges::find_if(values, [](const std::string& value) { return !value.empty(); });
    return found == values.end() ? "" : *found;
}

bool isTrue(const std::string& value) {
    return ::strcasecmp(value.c_str(), "true") == 0;
}

class ConfigFile {
public:
    ConfigFile() {
        if (const String path = owned(aws_get_config_file_path(aws_default_allocator(), nullptr)))
            m_sections.reset(aws_profile_collection_new_from_file(aws_default_allocator(), path.get(), AWS_PST_CONFIG));
    }

    std::string inProfile(const char* key, const char* subKey = nullptr) const {
        const String name = owned(aws_get_profile_name(aws_default_allocator(), nullptr));
        return valueIn(AWS_PROFILE_SECTION_TYPE_PROFILE, *name, key, subKey);
    }

    std::string inServices(const char* key) const {
        return valueIn(AWS_PROFILE_SECTION_TYPE_SERVICES, *stringOf(inProfile("services")), "s3", key);
    }

private:
    std::string valueIn(aws_profile_section_type type, const aws_string& name, const char* key,
                        const char* subKey) const {
        const auto* section = m_sections ? aws_profile_collection_get_section(m_sections.get(), type, &name) : nullptr;
        const auto* property = section ? aws_profile_get_property(section, stringOf(key).get()) : nullptr;
        const aws_string* value = !property ? nullptr
                                  : subKey  ? aws_profile_property_get_sub_property(property, stringOf(subKey).get())
                                            : aws_profile_property_get_value(property);
        return value ? aws_string_c_str(value) : "";
    }

    std::unique_ptr<aws_profile_collection, decltype(&aws_profile_collection_release)> m_sections{
        nullptr, aws_profile_collection_release};
};

} // namespace

Settings Settings::read() {
    const ConfigFile file;
    Settings settings{.region = firstOf({variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"),
                                         file.inProfile("region"), "us-east-1"}),
                      .endpoint = firstOf({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                                           file.inServices("endpoint_url"), file.inProfile("endpoint_url")}),
                      .addressingStyle = file.inProfile("s3", "addressing_style"),
                      .caBundle = firstOf({variable("AWS_CA_BUNDLE"), file.inProfile("ca_bundle")}),
                      .isAnonymous = isTrue(variable("SHARDSCOPE_S3_ANONYMOUS"))};
    if (isTrue(firstOf(
            {variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"), file.inProfile("ignore_configured_endpoint_urls")})))
        settings.endpoint.clear();
    std::string& endpoint = settings.endpoint;
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    // The message leaves the URL out, because it may hold a password.
    if (!endpoint.empty() && (!(endpoint.starts_with("http://") || endpoint.starts_with("https://")) ||
                              endpoint.find('@') != std::string::npos))
        throw StorageFailure(
            "the endpoint URL of the object store must start with https:// or http://, and name no user");
    const std::string attempts = firstOf({variable("AWS_MAX_ATTEMPTS"), file.inProfile("max_attempts")});
    settings.attempts = attempts.empty() ? defaultAttempts : std::clamp(std::atoi(attempts.c_str()), 2, 64);
    return settings;
}

std::string Settings::urlOf(const std::string& bucket, const std::string& bucketRegion) const {
    std::string url = endpoint.empty() ? fmt::format("https://s3.{}.amazonaws.com{}", bucketRegion,
                                                     bucketRegion.starts_with("cn-") ? ".cn" : "")
                                       : endpoint;
    // AWS's certificates do not cover a name with dots.
    const bool fitsHost = bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
    if (addressingStyle == "virtual" || (addressingStyle != "path" && endpoint.empty() && fitsHost))
        return url.insert(url.find("//") + 2, bucket + '.');
    return url + '/' + bucket;
}

} // namespace shardscope::s3
