#pragma once

// All text goes out through these, which escape control characters and line breaks, so that no name forges a line.

#include "engine/support/fields.h"
#include "engine/support/finding.h"
#include "engine/support/task.h"

namespace shardscope::cli {

/// Writes to standard output. Line breaks at the start of the text become blank lines.
void printLine(std::string_view text = {});
void printJson(const Json& json);
/// Writes to standard error, after the program's name.
void printNotice(std::string_view text);
void printError(const std::exception& error);
using Rows = std::vector<std::vector<std::string>>;

/// Columns are padded to the widest cell. `alignment` has 'l' or 'r' for each.
void printTable(const Rows& rows, std::string_view alignment);
void printFindings(const std::vector<Finding>& findings);

/// A task that draws its progress on standard error, if that is a terminal, and that SIGINT, SIGTERM and SIGHUP cancel.
class ForegroundTask : public Task {
public:
    ForegroundTask();
    ~ForegroundTask();
    ForegroundTask(const ForegroundTask&) = delete;
    ForegroundTask& operator=(const ForegroundTask&) = delete;
};

} // namespace shardscope::cli
