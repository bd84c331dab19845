#pragma once

// What a format's writer proposes.

#include "engine/layout/layout.h"

namespace shardscope {

/// The bytes of an output file that are not tensor data.
struct FileImage {
    struct Literal {
        Index offset = 0;
        std::shared_ptr<const std::string> bytes;
    };
    /// A record that is copied as it is, such as a random state among the user's keys.
    struct Copy {
        std::int32_t record = 0;
        std::shared_ptr<const py::Storage> storage;
    };
    /// Where a record's CRC-32 goes once it is known: four bytes inside a literal.
    struct CrcField {
        std::int32_t record = 0;
        Index offset = 0;
    };
    std::vector<Literal> literals;
    std::vector<Copy> copies;
    std::vector<CrcField> crcFields;
};

struct Target {
    /// Each content is filled from the source's tensor of the same name; weights and masters stand in for each other.
    Layout layout;
    /// One for each of `layout.files`.
    std::vector<FileImage> images;
    /// The destination is one file, rather than a folder that holds `layout.files`.
    bool singleFile = false;
    /// What the loading job must be configured with.
    std::vector<std::string> settings;
    /// Weights, masters or moments that the target drops.
    std::vector<std::string> dropped;
    /// Anything else that it cannot keep.
    std::vector<std::string> warnings;
    /// What the target needs and the source does not prove. With any of these it can be shown, but not written.
    std::vector<Finding> obstacles;
};

} // namespace shardscope
