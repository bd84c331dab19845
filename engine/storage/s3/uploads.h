#pragma once

#include "engine/storage/s3/client.h"
#include "engine/storage/shared_store.h"
#include "engine/support/thread_pool.h"

#include <map>

namespace shardscope::s3 {

/// All parts of an object but its last have this size. Refuses an object that is too large for S3.
Index partBytesOf(Index objectBytes);

/// The files of an unfinished output, as multipart uploads. Each part is sent in the background once it has all its
/// bytes. As a store, it can only be written to.
class Uploads : public Store {
public:
    /// The parts that are on their way take at most `memory`, unless one alone is larger.
    Uploads(Client& client, Index memory) : m_client(client), m_memory(memory) {}

    std::string prefix() const override { return std::string(objectScheme); }
    bool isDistant() const override { return true; }
    std::unique_ptr<OutputStream> create(const Location& file, Index size) override;

    /// Begins all uploads now, so that other processes can add parts and this one can abort them.
    void beginAll();
    /// Waits for the parts, and describes all uploads, or those with parts. Another process can adopt() that.
    Json describe(bool all);
    void adopt(const Json& description);

    /// Waits for the parts, and fails if any is missing. Returns the files' paths.
    std::vector<std::string> finish();
    /// Makes a finished file visible.
    void complete(const std::string& path);
    /// Drops the uploads that are not complete, as far as the store answers.
    void abort();

private:
    class Stream;
    struct File {
        Index size = 0;
        std::mutex beginning;
        Upload upload;
        /// A part that has not been sent has an empty one.
        std::vector<std::string> etags;
    };

    File& obtain(const std::string& path, Index size);
    void begin(File& file);
    void send(File& file, Index part, std::shared_ptr<std::byte[]> bytes, Index count);
    void waitForParts();

    Client& m_client;
    Index m_memory;
    std::mutex m_mutex;
    std::condition_variable m_sent;
    std::map<std::string, File> m_files;
    Index m_sendingBytes = 0;
    std::exception_ptr m_failure;
    ThreadPool m_senders{32};
};

} // namespace shardscope::s3
