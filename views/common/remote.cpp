#include "views/common/remote.h"

#include "engine/support/process.h"
#include "engine/support/text.h"
#include "views/common/widgets.h"

#include <QDialog>
#include <QFileInfo>
#include <QLineEdit>
#include <QProcess>
#include <QRegularExpression>
#include <QTemporaryDir>

namespace shardscope {
namespace {

// Each is one line in single quotes, which the login shell hands to sh whether it is bash, csh or fish.
constexpr std::string_view serveScript = R"(d="$HOME/.local/share/shardscope/program"; )"
                                         R"(if [ -x "$d/shardscope" ]; then exec "$d/shardscope" serve; fi; )"
                                         R"(PATH="$PATH:$HOME/.local/bin"; exec shardscope serve)";
/// The copy replaces an older one only once it has been seen to run.
constexpr std::string_view installScript =
    R"(set -e; d="$HOME/.local/share/shardscope"; mkdir -p "$d"; n=$(mktemp -d "$d/new.XXXXXX"); )"
    R"(if tar -xof - -C "$n" && "$n/shardscope" --version; then rm -rf "$d/program"; mv "$n" "$d/program"; )"
    R"(else rm -rf "$n"; exit 1; fi)";

QStringList sshCommand(const QString& host, std::string_view script) {
    static const QRegularExpression name(R"(\A(\w[\w.@+-]*@)?[\w:][\w.:%+-]*\z)");
    if (!name.match(host).hasMatch())
        refuse("'{}' is not the name of a host", host.toStdString());
    QStringList words{"env"};
    if (const std::optional<fs::path> window = findSiblingProgram("shardscope-gui"))
        words << "SSH_ASKPASS=" + verbatim(window->string()) << "SSH_ASKPASS_REQUIRE=force"
              << QString(askingVariable) + "=1";
    words << "ssh" << "-T";
    // A silent link counts as dropped after 20 s. The user's forwardings and login command are for their own logins.
    for (const char* option :
         {"ServerAliveInterval=5", "ServerAliveCountMax=4", "ClearAllForwardings=yes", "RemoteCommand=none"})
        words << "-o" << option;
    return words << "--" << host << "sh -c " + verbatim(shellQuoted(script));
}

} // namespace

RemoteAddress RemoteAddress::parse(const QString& text) {
    static const QRegularExpression remote(R"(\A([^/:\[]*@)?(?:\[([^/\]]+)\]|([^/:]+)):(.*)\z)",
                                           QRegularExpression::DotMatchesEverythingOption);
    const QRegularExpressionMatch parts = remote.match(text);
    if (!parts.hasMatch() || QFileInfo::exists(text))
        return {{}, text};
    return {parts.captured(1) + parts.captured(2) + parts.captured(3), parts.captured(4)};
}

QString RemoteAddress::text() const {
    const QString machine = host.section('@', -1);
    return host.isEmpty()
               ? path
               : host.chopped(machine.size()) + (machine.contains(':') ? '[' + machine + ']' : machine) + ':' + path;
}

QStringList remoteServeCommand(const QString& host) {
    return sshCommand(host, serveScript);
}

void copyProgramTo(const QString& host, const QString& program, QObject* owner,
                   std::function<void(const QString&)> onDone) {
    const QStringList command = sshCommand(host, installScript);
    const auto folder = std::make_shared<QTemporaryDir>();
    const CapturedOutput copy =
        runAndCapture({.arguments = {program.toStdString(), "portable-copy", folder->path().toStdString()}},
                      std::chrono::seconds(30));
    if (!copy.status || !copy.status->succeeded())
        return onDone(QObject::tr("The copy could not be made. %1").arg(linesText(copy.text).trimmed()));
    auto* ssh = new QProcess(owner);
    auto* tar = new QProcess(ssh);
    tar->setStandardOutputProcess(ssh);
    QObject::connect(ssh, &QProcess::finished, owner,
                     [ssh, folder, onDone = std::move(onDone)](int status, QProcess::ExitStatus how) {
                         ssh->deleteLater();
                         const QString words = QString::fromUtf8(ssh->readAllStandardError().right(1000)).trimmed();
                         onDone(how == QProcess::NormalExit && status == 0 ? QString()
                                : words.isEmpty() ? QObject::tr("ssh ended with status %1").arg(status)
                                                  : words);
                     });
    tar->start("tar", {"-cf", "-", "-C", folder->path(), "."});
    ssh->start(command.front(), command.mid(1));
}

std::optional<QString> askForSsh(const QString& prompt) {
    // An unknown host's key is confirmed with a word; anything else is a secret.
    const bool question = prompt.contains("(yes/no") || qEnvironmentVariable("SSH_ASKPASS_PROMPT") == "confirm";
    QDialog dialog;
    dialog.setWindowTitle("ssh – Shardscope");
    dialog.setMinimumWidth(520);
    auto* secret = named("secret", new QLineEdit(&dialog));
    secret->setEchoMode(QLineEdit::Password);
    secret->setHidden(question);
    QPushButton* accept =
        makeButton(question ? QObject::tr("Yes") : QObject::tr("Continue"), [&] { dialog.accept(); }, "primary");
    QPushButton* decline = makeButton(question ? QObject::tr("No") : QObject::tr("Cancel"), [&] { dialog.reject(); });
    dialog.setLayout(column({makeParagraph(prompt.trimmed()), secret, row({Stretch{}, decline, accept})}, 12, 18));
    (question ? decline : accept)->setDefault(true);
    if (dialog.exec() != QDialog::Accepted)
        return {};
    return question ? "yes" : secret->text();
}

} // namespace shardscope
