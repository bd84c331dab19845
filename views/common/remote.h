#pragma once

// Another machine is reached through the user's own `ssh`. Its command line holds the host's name and fixed words only:
// paths travel inside requests.

#include <QObject>
#include <QStringList>

#include <functional>

namespace shardscope {

struct RemoteAddress {
    /// The host is written as `ssh` takes it, perhaps with "user@". It is empty for this machine.
    QString host;
    QString path;

    /// As in `scp`, "host:path" has no slash before its colon. A local file of that name comes first.
    static RemoteAddress parse(const QString& text);
    QString text() const;
};

/// With these, `ssh` reports that it could not connect, and a shell that it could not find the program.
inline constexpr int sshFailedStatus = 255;
inline constexpr int programAbsentStatus = 127;
/// This variable is set for the `shardscope-gui` that `ssh` starts to ask the user something.
inline constexpr const char* askingVariable = "SHARDSCOPE_ASKPASS";

/// Runs `shardscope serve` there. Throws Error for what is no host's name.
QStringList remoteServeCommand(const QString& host);

/// Puts a portable copy of `program` in ~/.local/share/shardscope on the host.
/// `onDone` gets the reason for a failure, or nothing. Destroying `owner` stops it.
void copyProgramTo(const QString& host, const QString& program, QObject* owner,
                   std::function<void(const QString& error)> onDone);

/// Shows a prompt of `ssh` in a dialog. Returns nothing if the user declines.
std::optional<QString> askForSsh(const QString& prompt);

} // namespace shardscope
