#pragma once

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
    /// The four bytes inside a literal that take a record's CRC-32 once it is known.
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
    /// Each of `layout.files` has one image.
    std::vector<FileImage> images;
    /// The destination is one file, rather than a folder that holds `layout.files`.
    bool singleFile = false;
    /// The run that loads the output must have these settings.
    std::vector<std::string> settings;
    /// This names the weights, masters or moments that the target drops.
    std::vector<std::string> dropped;
    /// These name anything else that it cannot keep.
    std::vector<std::string> warnings;
    /// An obstacle is something that the target needs and the source does not prove. It prevents writing, not showing.
    std::vector<Finding> obstacles;
};

} // namespace shardscope
