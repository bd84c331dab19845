#pragma once

#include "engine/storage/s3/catalog.h"
#include "engine/storage/s3/uploads.h"

namespace shardscope::s3 {

/// This object lies in a folder while its files appear one by one. It names the writer, and keeps others away.
inline constexpr std::string_view publishingMarker = ".shardscope-partial";

/// S3 has no rename. All files stay unfinished uploads until the commit, which completes them in the order of their
/// precedence, so that a loader finds what it starts from only when the rest is there.
class ObjectOutput : public SharedOutput {
public:
    ObjectOutput(Client& client, Catalog& catalog, Location destination, const OutputOptions& options);
    ~ObjectOutput() override;
    ObjectOutput(const ObjectOutput&) = delete;
    ObjectOutput& operator=(const ObjectOutput&) = delete;

    Location location() const override { return {m_uploads, m_destination.key()}; }
    void commit(const ReplacementRule& replace, bool sync) override;

    Location scratch() const override;
    Json share(const std::vector<SharedFile>& files) override;
    void adopt(const std::vector<Json>& receipts) override;

private:
    std::string marker() const { return (m_destination / publishingMarker).key(); }
    void takeTurn();
    std::vector<std::string> objectsReplaced(const std::vector<std::string>& paths, const ReplacementRule& replace);
    /// Returns the paths in groups of equal precedence, the lowest first.
    std::vector<std::vector<std::string>> inStages(const std::vector<std::string>& paths) const;
    void removeAll(const std::vector<std::string>& paths);

    Client& m_client;
    Catalog& m_catalog;
    Location m_destination;
    OutputOptions m_options;
    std::string m_writer;
    std::shared_ptr<Uploads> m_uploads;
    bool m_isShared = false;
    bool m_hasTurn = false;
    /// The destination holds a part of a checkpoint, so the marker must stay.
    bool m_isTorn = false;
    /// These may be visible already.
    std::vector<std::string> m_completed;
};

} // namespace shardscope::s3
