#include "views/common/backend.h"

#include "engine/support/file.h"

#include <QProcess>
#include <QThread>

#include <atomic>

namespace shardscope {

/// The child process. All but the constructor, the destructor and post() runs on the link's thread.
class Backend::Link {
public:
    explicit Link(Backend& backend) : m_backend(backend), m_process(new QProcess) {
        m_process->moveToThread(&m_thread);
        connect(m_process, &QProcess::readyReadStandardOutput, m_process, [this] {
            const QByteArray bytes = m_process->readAllStandardOutput();
            m_parser.feed({bytes.constData(), static_cast<std::size_t>(bytes.size())});
        });
        connect(m_process, &QProcess::readyReadStandardError, m_process,
                [this] { m_lastWords = (m_lastWords + m_process->readAllStandardError()).right(1000); });
        connect(m_process, &QProcess::finished, m_process, [this](int status, QProcess::ExitStatus how) {
            if (how == QProcess::CrashExit)
                giveUp(tr("was killed or crashed"));
            else
                giveUp(tr("exited with status %1").arg(status), status);
        });
        m_thread.start();
        post([this, command = backend.m_command] {
            m_process->start(command.value(0), command.mid(1));
            if (!m_process->waitForStarted())
                giveUp(tr("did not start (%1: %2)").arg(command.value(0), m_process->errorString()));
            m_processId = m_process->processId();
        });
    }

    ~Link() {
        post([this] {
            m_process->disconnect();
            // The child only reads; what writes is a job of its own, and goes on.
            m_process->kill();
            m_process->waitForFinished();
            delete m_process;
            m_thread.quit();
        });
        m_thread.wait();
    }

    void post(std::function<void()> action) { QMetaObject::invokeMethod(m_process, std::move(action)); }
    qint64 processId() const { return m_processId; }

    void send(Frame frame, Decoder decode) {
        const std::int64_t id = frame.id;
        try {
            m_process->write(QByteArray::fromStdString(encodeFrame(std::move(frame))));
            if (decode)
                m_decoders[id] = decode;
            else
                m_decoders.erase(id);
        } catch (const Error& error) {
            deliver(id, nullptr, error.what());
        }
    }

private:
    void toGui(std::function<void()> action) { QMetaObject::invokeMethod(&m_inbox, std::move(action)); }

    void deliver(std::int64_t id, std::shared_ptr<void> reply, const std::string& error = {}) {
        m_decoders.erase(id);
        toGui([&backend = m_backend, id, reply = std::move(reply), error] {
            backend.deliver(id, reply.get(), QString::fromStdString(error));
        });
    }

    void receive(const Frame& frame) {
        if (frame.type == FrameType::Hello && !std::exchange(m_greeted, true))
            toGui([&backend = m_backend, version = frame.body["program"]] {
                backend.greet(version.isString() ? QString::fromStdString(version.string()) : QString());
            });
        const auto decoder = m_decoders.find(frame.id);
        if (decoder == m_decoders.end())
            return;
        try {
            if (frame.type == FrameType::Progress)
                toGui([&backend = m_backend, id = frame.id, progress = fromJson<ProgressBody>(frame.body)] {
                    backend.deliverProgress(id, progress);
                });
            else if (frame.type == FrameType::Reply)
                deliver(frame.id, decoder->second(frame.body));
            else
                deliver(frame.id, nullptr, fromJson<ErrorBody>(frame.body).message);
        } catch (const Error& error) {
            deliver(frame.id, nullptr,
                    fmt::format("the answer of shardscope serve is not understood: {}", error.what()));
        }
    }

    void skip(const std::string& reason) {
        // A login shell may print before the greeting; another version of the protocol is not such noise.
        if (m_greeted || reason.find("protocol version") != std::string::npos)
            giveUp(tr("is not understood: %1").arg(QString::fromStdString(reason)));
    }

    void giveUp(const QString& reason, int status = -1) {
        const QString words = QString::fromUtf8(m_lastWords).trimmed();
        toGui([&backend = m_backend, status, text = reason + (words.isEmpty() ? "." : ": " + words)] {
            backend.giveUp(text, status);
        });
    }

    Backend& m_backend;
    QThread m_thread;
    /// The inbox lives on the GUI thread. What is queued for it ends with the link.
    QObject m_inbox;
    QProcess* m_process;
    std::atomic<qint64> m_processId = 0;
    FrameParser m_parser{[this](const Frame& frame) { receive(frame); },
                         [this](const std::string& reason) { skip(reason); }};
    std::map<std::int64_t, Decoder> m_decoders;
    QByteArray m_lastWords;
    bool m_greeted = false;
};

Pending::Ticket::~Ticket() {
    if (active())
        backend->cancel(id);
}

bool Pending::Ticket::active() const {
    return backend && backend->m_calls.contains(id);
}

Backend::Backend(QStringList command, QObject* parent)
    : QObject(parent), m_command(std::move(command)), m_link(std::make_unique<Link>(*this)) {}

Backend::~Backend() = default;

QStringList Backend::localCommand() {
    return {QString::fromStdString(executablePath().replace_filename("shardscope").string()), "serve"};
}

qint64 Backend::processId() const {
    return m_link->processId();
}

void Backend::restart() {
    m_link = std::make_unique<Link>(*this);
    m_alive = true;
    m_calls.clear();
}

void Backend::switchTo(QStringList command) {
    m_command = std::move(command);
    m_interrupted = false;
    restart();
}

void Backend::greet(const QString& version) {
    emit connected(version);
    if (std::exchange(m_interrupted, false))
        emit restarted();
}

Pending Backend::start(std::string_view operation, Json body, Decoder decode, Call call) {
    const std::int64_t id = ++m_lastId;
    m_calls[id] = std::move(call);
    if (m_alive)
        m_link->post([link = m_link.get(), decode,
                      frame = Frame{FrameType::Request, id, std::string(operation), std::move(body)}]() mutable {
            link->send(std::move(frame), decode);
        });
    else
        QMetaObject::invokeMethod(
            this, [this, id] { deliver(id, nullptr, tr("shardscope serve has stopped")); }, Qt::QueuedConnection);
    Pending pending;
    pending.m_ticket = std::make_unique<Pending::Ticket>(this, id);
    return pending;
}

void Backend::cancel(std::int64_t id) {
    m_calls.erase(id);
    if (m_alive)
        m_link->post([link = m_link.get(), id] { link->send({FrameType::Cancel, id}, nullptr); });
    if (idle())
        QMetaObject::invokeMethod(this, &Backend::becameIdle, Qt::QueuedConnection);
}

void Backend::deliverProgress(std::int64_t id, const ProgressBody& progress) {
    const auto call = m_calls.find(id);
    if (call == m_calls.end())
        return;
    // The handler is copied, because it may cancel its own request.
    if (const OnProgress onProgress = call->second.onProgress)
        onProgress(progress);
    else
        emit progressed(progress);
}

void Backend::deliver(std::int64_t id, void* reply, const QString& error) {
    const auto call = m_calls.extract(id);
    if (!call)
        return;
    if (reply)
        call.mapped().onReply(reply);
    else if (call.mapped().onError)
        call.mapped().onError(error);
    else if (m_alive)
        emit failed(error);
    if (idle())
        emit becameIdle();
}

void Backend::giveUp(const QString& reason, int status) {
    if (!std::exchange(m_alive, false))
        return;
    m_interrupted = true;
    emit died(reason, status);
    for (const std::int64_t last = m_lastId; !m_calls.empty() && m_calls.begin()->first <= last;)
        deliver(m_calls.begin()->first, nullptr, tr("shardscope serve has stopped"));
}

} // namespace shardscope
