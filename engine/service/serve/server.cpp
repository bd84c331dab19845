#include "engine/service/serve/server.h"

#include "engine/messages/frame.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <poll.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <thread>

namespace shardscope {
namespace {

/// There are far more threads than cores, so that a quick request never waits behind scans of an entire checkpoint.
constexpr std::size_t maxThreads = 24;
constexpr std::size_t maxUnanswered = 1024;

class Server {
public:
    Server(const Operations& operations, int output) : m_operations(operations), m_output(output) {}

    ~Server() {
        const std::scoped_lock lock(m_mutex);
        m_closing = true;
        for (const auto& [id, task] : m_unanswered)
            task->cancel();
        m_changed.notify_all();
    }

    void greet() {
        HelloBody hello{.program = std::string(programVersion())};
        for (const auto& [name, operation] : m_operations)
            hello.operations.push_back(name);
        send(encodeFrame({.type = FrameType::Hello, .body = toJson(hello)}));
    }

    void accept(Frame frame) {
        const std::int64_t id = frame.id;
        try {
            if (frame.type == FrameType::Request) {
                enqueue(std::move(frame));
            } else if (frame.type == FrameType::Cancel) {
                const std::scoped_lock lock(m_mutex);
                if (const auto found = m_unanswered.find(id); found != m_unanswered.end())
                    found->second->cancel();
            } else {
                refuse("a client sends 'request' and 'cancel', not '{}'", nameOf(frame.type));
            }
        } catch (const Error& error) {
            sendError(id, error.exitStatus(), printableMessage(error));
        }
    }

    void sendError(std::int64_t id, int status, const std::string& message) { send(errorFrame(id, status, message)); }

    /// Tells whether all requests were answered within that time.
    bool waitUntilIdle(std::chrono::milliseconds time) {
        std::unique_lock lock(m_mutex);
        return m_changed.wait_for(lock, time, [this] { return m_active == 0; });
    }

private:
    struct Call {
        Frame request;
        std::shared_ptr<Task> task;
    };

    static std::string errorFrame(std::int64_t id, int status, const std::string& message) {
        // A message may quote a request, and must still fit in a frame.
        return encodeFrame(
            {.type = FrameType::Error, .id = id, .body = toJson(ErrorBody{status, message.substr(0, 65536)})});
    }

    void enqueue(Frame request) {
        if (!m_operations.contains(request.operation))
            refuse("Shardscope {} has no operation '{}'", programVersion(), request.operation.substr(0, 100));
        const std::scoped_lock lock(m_mutex);
        if (request.id <= 0 || m_unanswered.contains(request.id))
            refuse("a request needs a positive \"id\" that no unanswered request has");
        if (m_unanswered.size() >= maxUnanswered)
            refuse("more than {} requests are unanswered", maxUnanswered);
        auto task = std::make_shared<Task>([this, id = request.id](const Progress& progress) {
            send(encodeFrame({.type = FrameType::Progress,
                              .id = id,
                              .body = toJson(ProgressBody{progress.phase, progress.done, progress.total})}));
        });
        if (request.body.isNull())
            request.body = Json::Object();
        m_unanswered[request.id] = task;
        m_queue.push_back({std::move(request), std::move(task)});
        if (++m_active > m_threads.size() && m_threads.size() < maxThreads)
            m_threads.emplace_back([this] { work(); });
        m_changed.notify_all();
    }

    void work() {
        std::unique_lock lock(m_mutex);
        for (;;) {
            m_changed.wait(lock, [this] { return m_closing || !m_queue.empty(); });
            if (m_closing)
                return;
            const Call call = std::move(m_queue.front());
            m_queue.pop_front();
            lock.unlock();
            const std::string line = answer(call);
            // The id is free again by the time that the client reads the answer.
            lock.lock();
            m_unanswered.erase(call.request.id);
            lock.unlock();
            send(line);
            lock.lock();
            --m_active;
            m_changed.notify_all();
        }
    }

    std::string answer(const Call& call) {
        const Frame& request = call.request;
        try {
            call.task->checkCancelled();
            Context context{*call.task, m_checkpoints};
            Json reply = m_operations.at(request.operation)(request.body, context);
            return encodeFrame({.type = FrameType::Reply, .id = request.id, .body = std::move(reply)});
        } catch (const std::exception& error) {
            return errorFrame(request.id, exitStatusOf(error), printableMessage(error));
        }
    }

    void send(std::string_view line) {
        const std::scoped_lock lock(m_outputMutex);
        while (!line.empty()) {
            const ssize_t written = ::write(m_output, line.data(), line.size());
            if (written >= 0)
                line.remove_prefix(static_cast<std::size_t>(written));
            else if (errno != EINTR)
                return; // The reader is gone, which serve() sees too.
        }
    }

    const Operations& m_operations;
    CheckpointCache m_checkpoints;
    int m_output;
    std::mutex m_outputMutex;

    std::mutex m_mutex;
    std::condition_variable m_changed;
    std::deque<Call> m_queue;
    std::map<std::int64_t, std::shared_ptr<Task>> m_unanswered;
    /// This counts the calls that are queued or running, or whose answer is being written.
    std::size_t m_active = 0;
    bool m_closing = false;
    std::vector<std::jthread> m_threads;
};

bool readerIsGone(int output) {
    pollfd state{output, 0, 0};
    return ::poll(&state, 1, 0) > 0;
}

} // namespace

void serve(const Operations& operations, int input, int output) {
    std::signal(SIGPIPE, SIG_IGN);
    Server server(operations, output);
    server.greet();
    FrameParser parser([&](Frame frame) { server.accept(std::move(frame)); },
                       [&](const std::string& reason) { server.sendError(0, 2, reason); });
    std::string buffer(65536, '\0');
    while (const ssize_t count = ::read(input, buffer.data(), buffer.size())) {
        if (count < 0 && errno != EINTR)
            refuse("cannot read requests: {}", std::strerror(errno));
        if (readerIsGone(output))
            return;
        if (count > 0)
            parser.feed({buffer.data(), static_cast<std::size_t>(count)});
    }
    parser.feed("\n");
    while (!readerIsGone(output) && !server.waitUntilIdle(std::chrono::milliseconds(50))) {
    }
}

} // namespace shardscope
