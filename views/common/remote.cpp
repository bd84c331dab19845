#include "views/common/remote.h"

#include "engine/support/process.h"
#include "engine/support/ssh.h"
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

/// The copy replaces an older one only once it has been seen to run.
constexpr std::string_view installScript =
    R"(set -e; d="$HOME/.local/share/shardscope"; mkdir -p "$d"; n=$(mktemp -d "$d/new.XXXXXX"); )"
    R"(if tar -xof - -C "$n" && "$n/shardscope" --version; then rm -rf "$d/program"; mv "$n" "$d/program"; )"
    R"(else rm -rf "$n"; exit 1; fi)";

QStringList sshWithDialog(const QString& host, std::string_view script) {
    QStringList words{"env"};
    if (const std::optional<fs::path> window = findSiblingProgram("shardscope-gui"))
        words << "SSH_ASKPASS=" + verbatim(window->string()) << "SSH_ASKPASS_REQUIRE=force"
              << QString(askingVariable) + "=1";
    for (const std::string& word : sshCommand(host.toStdString(), script))
        words << verbatim(word);
    return words;
}

} // namespace

RemoteAddress RemoteAddress::parse(const QString& text) {
    static const QRegularExpression remote(R"(\A([^/:\[]*@)?(?:\[([^/\]]+)\]|([^/:]+)):(.*)\z)",
                                           QRegularExpression::DotMatchesEverythingOption);
    const QRegularExpressionMatch parts = remote.match(text);
    if (!parts.hasMatch() || isObjectUrl(text.toStdString()) || QFileInfo::exists(text))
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
    return sshWithDialog(host, remoteProgramScript("serve"));
}

void copyProgramTo(const QString& host, const QString& program, QObject* owner,
                   std::function<void(const QString&)> onDone) {
    const QStringList command = sshWithDialog(host, installScript);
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
