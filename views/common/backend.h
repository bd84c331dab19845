#pragma once

#include "engine/messages/frame.h"

#include <QObject>
#include <QPointer>
#include <QStringList>

#include <map>
#include <memory>

namespace shardscope {

class Backend;

/// A request in flight. Replacing or destroying the handle cancels it and drops its answer, so a view keeps the handle
/// as a member and may capture `this`.
class [[nodiscard]] Pending {
public:
    /// A request is active until it is answered or cancelled.
    bool active() const { return m_ticket && m_ticket->active(); }

private:
    friend class Backend;
    struct Ticket {
        ~Ticket();
        bool active() const;
        QPointer<Backend> backend;
        std::int64_t id;
    };
    std::unique_ptr<Ticket> m_ticket;
};

/// The client of a `shardscope serve` child. Use it from the GUI thread, where all callbacks run; frames are read and
/// decoded on a thread of their own.
class Backend : public QObject {
    Q_OBJECT
public:
    using OnError = std::function<void(const QString& message)>;
    using OnProgress = std::function<void(const ProgressBody&)>;

    explicit Backend(QStringList command, QObject* parent = nullptr);
    ~Backend() override;
    /// Runs the `shardscope` beside this program.
    static QStringList localCommand();

    /// Without `onError`, a failure goes to failed().
    template <class Request>
    Pending send(const Request& request, std::function<void(typename Request::Reply)> onReply, OnError onError = {},
                 OnProgress onProgress = {}) {
        using Reply = typename Request::Reply;
        Decoder decode = [](const Json& body) -> std::shared_ptr<void> {
            return std::make_shared<Reply>(fromJson<Reply>(body));
        };
        auto deliver = [onReply = std::move(onReply)](void* reply) { onReply(std::move(*static_cast<Reply*>(reply))); };
        return start(Request::operation, toJson(request), std::move(decode),
                     {std::move(deliver), std::move(onError), std::move(onProgress)});
    }

    /// No request is in flight.
    bool idle() const { return m_calls.empty(); }
    bool alive() const { return m_alive; }
    qint64 processId() const;
    /// Starts a new child, after died().
    void restart();
    /// Starts another command in the child's place. Requests in flight are dropped.
    void switchTo(QStringList command);

signals:
    /// A request without a handler of its own has failed.
    void failed(const QString& message);
    /// A request without a handler of its own has made progress.
    void progressed(const shardscope::ProgressBody& progress);
    void becameIdle();
    /// Requests in flight fail, and so do new ones until restart().
    /// `reason` goes on from "it"; `status` is the child's exit status, or -1.
    void died(const QString& reason, int status);
    /// A child has greeted, with its version of Shardscope.
    void connected(const QString& version);
    /// Follows connected() if a child died before.
    void restarted();

private:
    friend class Pending;
    class Link;
    using Decoder = std::shared_ptr<void> (*)(const Json&);
    struct Call {
        std::function<void(void*)> onReply;
        OnError onError;
        OnProgress onProgress;
    };

    Pending start(std::string_view operation, Json body, Decoder decode, Call call);
    void cancel(std::int64_t id);
    void deliverProgress(std::int64_t id, const ProgressBody& progress);
    /// Without a reply, it delivers the error.
    void deliver(std::int64_t id, void* reply, const QString& error);
    void greet(const QString& version);
    void giveUp(const QString& reason, int status);

    QStringList m_command;
    std::unique_ptr<Link> m_link;
    std::map<std::int64_t, Call> m_calls;
    std::int64_t m_lastId = 0;
    bool m_alive = true;
    bool m_interrupted = false;
};

} // namespace shardscope
