#pragma once

// These are the requests that the object store makes. app/s3 implements them with AWS's library, in a module that is
// loaded at the first s3:// path, so that no other program has to carry that library and its OpenSSL.

#include "engine/support/arithmetic.h"

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardscope::s3 {

/// Every path here is a bucket, a slash and a key.
struct Object {
    std::string path;
    Index size = 0;
    Index modifiedSeconds = 0;
    std::string etag;
};

struct ListRequest {
    std::string prefix;
    /// Without this, what lies below a further slash is summed up as a folder.
    bool recursive = false;
    std::string startAfter;
    std::string continuation;
    int most = 1000;
};

struct Page {
    std::vector<Object> objects;
    /// These end with a slash.
    std::vector<std::string> folders;
    /// It is empty on the last page.
    std::string continuation;
};

/// A multipart upload, which nobody sees until it is completed.
struct Upload {
    std::string path;
    std::string id;
    /// The finished object carries this in its metadata, which tells it from any other of that name.
    std::string mark;
};

/// Any thread may call these. They wait for the answer, and throw StorageFailure when retries do not help.
class Client {
public:
    virtual ~Client() = default;

    /// Returns nothing if these credentials may not list the prefix.
    virtual std::optional<Page> list(const ListRequest& request) = 0;
    /// Fails unless the object still has this ETag.
    virtual void read(const Object& object, Index offset, std::span<std::byte> into) = 0;
    virtual std::optional<std::string> get(const std::string& path) = 0;
    /// Returns false if `onlyIfAbsent` is set and the object exists.
    virtual bool put(const std::string& path, std::string_view content, bool onlyIfAbsent) = 0;
    virtual void remove(const std::string& path) = 0;

    virtual Upload beginUpload(const std::string& path) = 0;
    /// Parts count from 1. Returns the part's ETag.
    virtual std::string uploadPart(const Upload& upload, int number, std::span<const std::byte> bytes) = 0;
    virtual void complete(const Upload& upload, const std::vector<std::string>& etags) = 0;
    virtual void abort(const Upload& upload) = 0;
};

inline constexpr const char* moduleName = "libshardscope-s3.so";

} // namespace shardscope::s3

/// The module's one entry. It reads AWS's standard settings, and the client lives as long as the process.
extern "C" shardscope::s3::Client* shardscopeConnectS3();
