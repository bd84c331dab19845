#pragma once

// `shardscope serve` and its client exchange frames, each a JSON object on one line. See docs/serve.md.

#include "engine/support/fields.h"

#include <functional>

namespace shardscope {

inline constexpr int protocolVersion = 1;
inline constexpr std::size_t maxFrameBytes = std::size_t{64} << 20;

/// A client sends Request and Cancel. Each request is answered by any number of Progress, then one Reply or Error.
SHARDSCOPE_ENUM(FrameType, Hello, Request, Cancel, Progress, Reply, Error);

struct Frame {
    FrameType type = FrameType::Request;
    /// The client chooses the id, from 1 up. An error about a line that is no frame has 0.
    std::int64_t id = 0;
    std::string operation;
    Json body;
};

struct HelloBody {
    std::string program;
    std::vector<std::string> operations;
    SHARDSCOPE_FIELDS(program, operations)
};

struct ProgressBody {
    std::string phase;
    std::int64_t done = 0;
    std::int64_t total = 0;
    SHARDSCOPE_FIELDS(phase, done, total)
};

struct ErrorBody {
    /// The command line would exit with this: 1 for a finding, 2 for wrong input, 130 if cancelled.
    int status = 2;
    std::string message;
    SHARDSCOPE_FIELDS(status, message)
};

/// Includes the line break. Refuses a frame over the size limit.
std::string encodeFrame(Frame frame);
/// Refuses a line that is no frame of this version.
Frame parseFrame(std::string_view line);

/// Turns any bytes, in any portions, into frames. A bad or overlong line is reported once and skipped.
class FrameParser {
public:
    using OnFrame = std::function<void(Frame)>;
    using OnBadLine = std::function<void(const std::string& reason)>;

    FrameParser(OnFrame onFrame, OnBadLine onBadLine, std::size_t limit = maxFrameBytes);
    void feed(std::string_view bytes);

private:
    void finishLine();

    OnFrame m_onFrame;
    OnBadLine m_onBadLine;
    std::size_t m_limit;
    std::string m_line;
    bool m_skipping = false;
    bool m_hasBegun = false;
};

} // namespace shardscope
