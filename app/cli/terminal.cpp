#include "app/cli/terminal.h"

#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>

namespace shardscope::cli {
namespace {

constexpr std::array stopSignals{SIGINT, SIGTERM, SIGHUP};
std::atomic<Task*> foregroundTask = nullptr;

void cancelForegroundTask(int) {
    if (Task* task = foregroundTask)
        task->cancel();
}

/// Signals that were ignored when the program started, as under nohup, stay ignored.
void handleStopSignals(void (*handler)(int)) {
    for (const int signal : stopSignals)
        if (std::signal(signal, handler) == SIG_IGN)
            std::signal(signal, SIG_IGN);
}

class ProgressLine {
public:
    void operator()(const Progress& progress) {
        const auto now = std::chrono::steady_clock::now();
        if (progress.done == 0)
            m_start = now;
        std::string line = printable(progress.phase);
        const double seconds = std::chrono::duration<double>(now - m_start).count();
        if (progress.total > 0 && seconds > 0) {
            const auto done = static_cast<double>(progress.done);
            line += fmt::format(" {:3.0f}%  {} of {}  {}/s", 100 * done / static_cast<double>(progress.total),
                                formatBytes(progress.done), formatBytes(progress.total),
                                formatBytes(static_cast<Index>(done / seconds)));
        }
        fmt::print(stderr, "\r{}\x1b[K", line);
    }

private:
    std::chrono::steady_clock::time_point m_start;
};

void printComplaint(std::string_view printableText) {
    std::fflush(stdout);
    fmt::print(stderr, "shardscope: {}\n", printableText);
}

std::size_t widthOf(std::string_view text) {
    return static_cast<std::size_t>(std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; }));
}

} // namespace

void printLine(std::string_view text) {
    const std::size_t blankLines = std::min(text.find_first_not_of('\n'), text.size());
    fmt::print("{}{}\n", text.substr(0, blankLines), printable(text.substr(blankLines)));
}

void printJson(const Json& json) {
    fmt::print("{}\n", printableJson(toText(json, true)));
}

void printNotice(std::string_view text) {
    printComplaint(printable(text));
}

void printError(const std::exception& error) {
    printComplaint(printableMessage(error));
}

void printTable(const Rows& rows, std::string_view alignment) {
    std::vector<std::size_t> widths(alignment.size());
    for (const auto& row : rows)
        for (std::size_t column = 0; column < row.size(); ++column)
            widths.at(column) = std::max(widths.at(column), widthOf(printable(row[column])));
    for (const auto& row : rows) {
        std::string line;
        for (std::size_t column = 0; column < row.size(); ++column) {
            const std::string cell = printable(row[column]);
            const std::string gap(widths[column] - widthOf(cell), ' ');
            line += (alignment[column] == 'r' ? gap + cell : cell + gap) + "  ";
        }
        fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
    }
}

void printFindings(const std::vector<Finding>& findings) {
    for (const Finding& finding : findings) {
        printLine(fmt::format("{}: {} [{}]", nameOf(finding.severity), finding.message, finding.code));
        std::vector<std::string> place;
        if (!finding.file.empty())
            place.push_back(finding.file);
        if (finding.rank)
            place.push_back(fmt::format("rank {}", *finding.rank));
        if (!finding.role.empty())
            place.push_back(finding.role);
        if (finding.elementBegin && finding.elementEnd)
            place.push_back(fmt::format("elements [{}, {})", *finding.elementBegin, *finding.elementEnd));
        if (!place.empty())
            printLine("  where: " + join(place, ", "));
        if (!finding.tensors.empty())
            printLine("  tensors: " + joinFirst(finding.tensors, 8));
        if (!finding.advice.empty())
            printLine("  " + finding.advice);
        if (!finding.fix.empty())
            printLine(fmt::format("  fix: `shardscope repair` applies {}", finding.fix.front()["edit"].string()));
    }
}

ForegroundTask::ForegroundTask() : Task(::isatty(STDERR_FILENO) ? Observer(ProgressLine()) : Observer()) {
    foregroundTask = this;
    handleStopSignals(cancelForegroundTask);
}

ForegroundTask::~ForegroundTask() {
    handleStopSignals(SIG_DFL);
    foregroundTask = nullptr;
    if (::isatty(STDERR_FILENO))
        std::fputs("\r\x1b[K", stderr);
}

} // namespace shardscope::cli
