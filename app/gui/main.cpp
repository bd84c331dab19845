#include "app/gui/window/main_window.h"
#include "engine/support/text.h"
#include "views/common/remote.h"
#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QApplication>
#include <QCommandLineParser>
#include <QRegularExpression>
#include <QSettings>
#include <QTimer>

using namespace shardscope;

namespace {

int complain(const QString& text) {
    fmt::print(stderr, "shardscope: {}\n", printable(text.toStdString(), true));
    return 2;
}

/// Saves the window once its page has had nothing left to load for a few turns of the event loop.
int takeScreenshot(MainWindow& window, const QString& view, const QString& file) {
    int calmTurns = 0;
    QTimer poll;
    QObject::connect(&poll, &QTimer::timeout, [&] {
        const Page* page = window.currentPage();
        const bool arrived = view.isEmpty() || page == window.page(view);
        calmTurns = arrived && page->loaded() ? calmTurns + 1 : 0;
        if (calmTurns > 5 || !window.message().isEmpty())
            QApplication::exit();
    });
    poll.start(30);
    QApplication::exec();
    if (!window.message().isEmpty())
        return complain(window.message());
    try {
        savePicture(window, file);
    } catch (const Error& error) {
        return complain(errorText(error));
    }
    return 0;
}

void compareWith(Selection& selection, const QStringList& paths) {
    std::vector<std::string> others;
    for (const QString& path : paths.mid(0, mostComparedRuns))
        others.push_back(path.toStdString());
    selection.hasCheckpoint() ? selection.setBaseline({.path = others.back()}) : selection.setComparedRuns(others);
}

bool wantsDarkTheme(const QString& asked) {
    const QString chosen = asked.isEmpty() ? QSettings().value("theme").toString() : asked;
    return chosen.isEmpty() ? QApplication::palette().window().color().lightness() < 128 : chosen == "dark";
}

} // namespace

int main(int argc, char** argv) {
    if (std::any_of(argv, argv + argc, [](std::string_view word) { return word.starts_with("--screenshot"); })) {
        qputenv("QT_QPA_PLATFORM", "offscreen");
        // Qt warns about the missing desktop, which a screenshot does not need.
        qInstallMessageHandler([](QtMsgType type, const QMessageLogContext&, const QString& text) {
            if (type == QtCriticalMsg || type == QtFatalMsg)
                complain(text);
        });
    }
    const QApplication application(argc, argv);
    QApplication::setOrganizationName("shardscope");
    QApplication::setApplicationName("shardscope");
    QApplication::setDesktopFileName("shardscope");
    QApplication::setWindowIcon(QIcon(":/icon/shardscope.png"));
    QApplication::setApplicationVersion(QString::fromStdString(std::string(programVersion())));

    if (qEnvironmentVariableIsSet(askingVariable)) {
        applyTheme(wantsDarkTheme({}));
        const std::optional<QString> answer = askForSsh(QApplication::arguments().value(1));
        if (answer)
            fmt::print("{}\n", answer->toStdString());
        return answer ? 0 : 1;
    }

    QCommandLineParser parser;
    parser.setApplicationDescription("The window of Shardscope.");
    parser.addHelpOption();
    parser.addVersionOption();
    parser.addPositionalArgument("path", "A checkpoint, a folder of checkpoints, or a run.");
    parser.addOptions({{"view", "The view to show first.", "name"},
                       {"screenshot", "Save a picture of the window and exit.", "file"},
                       {"theme", "light or dark.", "name"},
                       {"compare", "Another run to overlay, or the other checkpoint of the view diff.", "path"},
                       {"size", "The window's size, as in 1280x720.", "size"},
                       {"edits", "Edits to show the checkpoint with, as in a request to serve.", "json"},
                       {"checkpoint", "A checkpoint to open beside the run.", "path"}});
    parser.process(application);
    const QString view = parser.value("view").toLower();
    const QString themeName = parser.value("theme").toLower();
    const QString path = parser.positionalArguments().value(0);
    if (!QStringList{"", "light", "dark"}.contains(themeName))
        return complain("--theme is light or dark, not '" + themeName + "'");

    applyTheme(parser.isSet("screenshot") ? themeName == "dark" : wantsDarkTheme(themeName));
    MainWindow window(Backend::localCommand());
    if (!view.isEmpty() && !window.page(view)) {
        QStringList names;
        for (const Page* page : window.findChildren<Page*>())
            names << page->objectName();
        names << "diff";
        names.sort();
        return complain("there is no view '" + view + "'; there are: " + names.join(", "));
    }
    if (!parser.isSet("screenshot"))
        window.useSavedSettings();
    if (!path.isEmpty())
        window.workspace().openAddress(path, view);
    else if (view.isEmpty() || view == "start" || view == "new_run" || view == "new_script" || view == "jobs")
        window.showView(view);
    else
        return complain("the view '" + view + "' needs a PATH");
    if (parser.isSet("compare"))
        QObject::connect(
            &window.workspace(), &Workspace::opened, &window,
            [&] { compareWith(window.workspace().selection(), parser.values("compare")); }, Qt::SingleShotConnection);
    if (parser.isSet("size")) {
        const QRegularExpressionMatch size =
            QRegularExpression(R"(\A(\d{3,4})[xX](\d{3,4})\z)").match(parser.value("size"));
        if (!size.hasMatch())
            return complain("--size is written like 1280x720, not '" + parser.value("size") + "'");
        window.resize(size.captured(1).toInt(), size.captured(2).toInt());
    }
    if (parser.isSet("checkpoint"))
        QObject::connect(
            &window.workspace(), &Workspace::viewRequested, &window,
            [&] { window.workspace().openCheckpoint({.path = parser.value("checkpoint").toStdString()}); },
            Qt::SingleShotConnection);
    if (parser.isSet("edits"))
        QObject::connect(
            &window.workspace(), &Workspace::opened, &window,
            [&] {
                const auto given = fromJson<CheckpointRef>(parseJson(parser.value("edits").toStdString(), "--edits"));
                window.workspace().setEdits(given.edits, given.inputs, view.isEmpty() ? "edit" : view);
            },
            Qt::SingleShotConnection);
    window.show();
    return parser.isSet("screenshot") ? takeScreenshot(window, view, parser.value("screenshot")) : QApplication::exec();
}
