#pragma once

#include <string>

namespace shardscope::s3 {

/// What AWS's variables and its config file say, apart from the credentials, which its library finds by itself.
struct Settings {
    std::string region;
    /// It is empty for AWS itself.
    std::string endpoint;
    /// This is "virtual", "path", or anything else to let the endpoint decide.
    std::string addressingStyle;
    std::string caBundle;
    int attempts = 0;
    bool isAnonymous = false;

    static Settings read();
    /// Returns the URL that a key of the bucket follows, after a slash.
    std::string urlOf(const std::string& bucket, const std::string& bucketRegion) const;
};

} // namespace shardscope::s3
