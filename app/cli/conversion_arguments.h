#pragma once

// Every command that writes a checkpoint has these options, and reports in the same way.

#include "app/cli/request.h"

namespace shardscope::cli {

/// It points into the request that its command fills, which must outlive it.
class ConversionArguments {
public:
    ConversionArguments(CheckpointRef& source, WriteOptions& write) : edits(source), m_source(source), m_write(write) {}

    /// Appends the options for edits, for writing and for opening.
    std::vector<Option> with(std::vector<Option> options);
    /// Completes the request from the options.
    void finish(bool usesFrom = false);
    /// Prints the reply, with these further keys if that is as JSON, and returns the exit status.
    int report(const ConversionReply& reply, const Json::Object& more = {}) const;

    EditOptions edits;
    bool json = false;
    bool useSlurm = false;

private:
    CheckpointRef& m_source;
    WriteOptions& m_write;
    std::string m_memory;
    std::string m_replicas = "stop";
    bool m_noSync = false;
    SlurmOptions m_slurm;
    std::optional<int> m_nodes;
};

/// A request together with the options that fill it.
template <class Request>
struct ConversionCommand {
    Request request;
    ConversionArguments arguments{request.source, request.write};
};

/// Appends the options that say what `merge` writes.
std::vector<Option> withMergeOptions(std::vector<Option> options, MergeRequest& request);

} // namespace shardscope::cli
