#pragma once

// What a format's writer is asked for, and what it proposes.

#include "engine/layout/layout.h"

namespace shardscope {

/// What is not given stays as in the source.
struct TargetOptions {
    /// A name from the registry of formats, or "huggingface" for a folder of safetensors shards.
    std::string format;
    std::optional<int> dp;
    std::optional<int> tp;
    std::optional<int> pp;
    std::optional<int> ep;
    std::optional<int> zeroStage;
    std::optional<Index> subGroupSize;
    std::optional<Index> maxGroupSize;
    /// "uniform", "parameters" or boundaries such as "0,3,7"; empty for equal numbers of transformer blocks.
    std::string partition;
    /// Split rules, as JSON text.
    std::string rules;
    /// Hyperparameters for a source that records none, as in "lr=1e-5" or "group.1.weight_decay=0".
    std::vector<std::string> set;

    // For whole tensors: "safetensors", "torch" and "huggingface".
    bool optimizer = false;
    std::optional<DType> dtype;
    std::optional<Index> maxShardSize;
    bool trainableOnly = false;
    bool dropTied = false;
};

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
    std::vector<std::string> losses;
    /// Anything else that it cannot keep.
    std::vector<std::string> warnings;
    /// What the target needs and the source does not prove. With any of these it can be shown, but not written.
    std::vector<Finding> obstacles;
};

/// Asks the writer of `options.format`. A layout that cannot hold the source is refused with the reason.
Target proposeTarget(const Layout& source, const TargetOptions& options);

} // namespace shardscope
