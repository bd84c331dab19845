#pragma once

#include "engine/conversion/budget.h"
#include "engine/conversion/output_writer.h"
#include "engine/layout/checksum_audit.h"
#include "engine/messages/checkpoint.h"
#include "engine/support/task.h"

namespace shardscope {

class BackgroundCheck;

/// Writes beside `destination`, checks the source's CRCs and that it did not change, syncs, and renames last. It stops
/// as soon as `check` fails, and publishes nothing before that has passed.
void execute(const Plan& plan, const Location& destination, const WriteOptions& options, Task& task,
             const BackgroundCheck* check = nullptr);

OutputOptions outputOptionsOf(const Plan& plan, const Location& destination, const WriteOptions& options);
void commit(Output& output, const Plan& plan, const WriteOptions& options);

/// Writes some of the target's files and publishes nothing: for ranks that each write their own.
void writeFiles(const Plan& plan, const std::vector<FileId>& files, const Location& output, const WriteOptions& options,
                Task& task, const BackgroundCheck* check = nullptr);

/// What is left to check and to complete after some spans were written.
struct WriteResult {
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

/// Each process of a distributed write calls this.
WriteResult writeSpans(const Plan& plan, const std::vector<FileSpan>& spans, const Location& output,
                       const WriteOptions& options, Task& task);

/// `output` is the target's folder, or its single file.
Location locationIn(const Location& output, const Plan& plan, const File& file);

} // namespace shardscope
