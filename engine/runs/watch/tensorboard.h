#pragma once

// TensorBoard's event files are TFRecord frames around Event messages, of which we read and write the scalars.

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

struct Scalar {
    std::string tag;
    Index step = 0;
    double value = 0;
    /// The time counts seconds since 1970.
    double time = 0;
};

struct ParsedScalars {
    std::vector<Scalar> scalars;
    /// This counts up to the end of the last complete record.
    Index consumedBytes = 0;
    /// This is the size of the record that follows, or 0 if its header is not there yet.
    Index nextRecordBytes = 0;
    Index damagedRecords = 0;
    /// A record's length is damaged, so that nothing after it can be found.
    bool lost = false;
};

/// The record frames an Event message with its length and checksums.
std::string tensorBoardRecord(std::string_view event);

/// The bytes may hold anything, as damage is counted rather than thrown.
ParsedScalars parseTensorBoard(std::string_view bytes);

/// The writer mirrors rank 0's events. A later attempt's file tells TensorBoard to drop the steps that it repeats.
class TensorBoardWriter {
public:
    TensorBoardWriter(const fs::path& folder, const Attempt& attempt);
    void write(const std::vector<Event>& events);

private:
    FileHandle m_file;
};

} // namespace shardscope
