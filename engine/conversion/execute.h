#pragma once

#include "engine/conversion/output_writer.h"
#include "engine/layout/checksum_audit.h"
#include "engine/support/task.h"

namespace shardscope {

struct ExecuteOptions {
    /// For buffers, in bytes.
    Index memory = Index{256} << 20;
    bool sync = true;
    /// Replace an existing destination, once the new one is whole.
    bool force = false;
};

/// The buffer memory that a plan will use under these options.
Index bufferBytes(const ExecuteOptions& options);

/// Writes beside `destination`, checks the source's CRCs and that it did not change, syncs, and renames last.
void execute(const Plan& plan, const fs::path& destination, const ExecuteOptions& options, Task& task);

/// Writes some of the target's files and publishes nothing: for ranks that each write their own.
void writeFiles(const Plan& plan, const std::vector<FileId>& files, const fs::path& output,
                const ExecuteOptions& options, Task& task);

/// What is left to check and to complete after some spans were written.
struct Receipt {
    struct CutFile {
        FileId file = 0;
        std::vector<PartialCrc> crcs;
        SHARDSCOPE_FIELDS(file, crcs)
    };
    Index bytes = 0;
    std::vector<CutFile> cutFiles;
    std::vector<ChecksumAudit::Reading> readings;
    SHARDSCOPE_FIELDS(bytes, cutFiles, readings)
};

/// For the processes of shares.h.
Receipt writeSpans(const Plan& plan, const std::vector<FileSpan>& spans, const fs::path& output,
                   const ExecuteOptions& options, Task& task);

/// `output` is the target's folder, or its single file.
fs::path pathIn(const fs::path& output, const Plan& plan, const File& file);

} // namespace shardscope
