#pragma once

// TensorBoard's event files: TFRecord frames around Event messages, of which we read and write the scalars.

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

struct Scalar {
    std::string tag;
    Index step = 0;
    double value = 0;
};

struct ParsedScalars {
    std::vector<Scalar> scalars;
    /// Up to the end of the last whole record.
    Index consumedBytes = 0;
    /// The size of the record that follows, if its header is there.
    Index nextRecordBytes = 0;
    Index damagedRecords = 0;
    /// A record's length is damaged, so that nothing after it can be found.
    bool lost = false;
};

/// Takes any bytes, and does not throw on what they hold.
ParsedScalars parseTensorBoard(std::string_view bytes);

/// Mirrors rank 0's events. A later attempt's file tells TensorBoard to drop the steps that it repeats.
class TensorBoardWriter {
public:
    TensorBoardWriter(const fs::path& folder, const Attempt& attempt);
    void write(const std::vector<Event>& events);

private:
    void append(std::string_view records);

    FileHandle m_file;
    Index m_size = 0;
};

} // namespace shardscope
