#include "app/gui/window/pages.h"
#include "views/common/widgets.h"

#include <QAction>
#include <QDir>
#include <QLineEdit>
#include <QProcess>
#include <QStandardPaths>

namespace shardscope {
namespace {

QPushButton* makeTile(QAction* action) {
    QPushButton* tile = named(action->objectName(), makeButton({}, [action] { action->trigger(); }, "tile"));
    tile->setAccessibleName(action->iconText());
    QLabel* help = makeParagraph(action->statusTip(), "muted");
    help->setAttribute(Qt::WA_TransparentForMouseEvents);
    QLabel* shortcut = makeLabel(action->shortcut().toString(QKeySequence::NativeText), "caption");
    tile->setLayout(column({makeLabel(action->iconText(), "heading"), help, Stretch{}, shortcut}, 6, 18));
    tile->setFixedHeight(140);
    tile->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
    return tile;
}

class StartPage : public Page {
public:
    StartPage(Workspace& workspace, RecentItems& recent, const QList<QAction*>& tiles)
        : Page(workspace, "start", tr("Start")), m_recent(recent) {
        QLabel* mark = makeLabel();
        QPixmap picture(":/icon/shardscope.png");
        picture.setDevicePixelRatio(4);
        mark->setPixmap(picture);
        QBoxLayout* name =
            column({makeLabel("Shardscope", "display"),
                    makeLabel(tr("See, check and reshape sharded checkpoints, and train your own."), "muted")},
                   0);

        QBoxLayout* actions = row({}, 12);
        for (QAction* action : tiles)
            actions->addWidget(makeTile(action), 1);

        auto* path = named("path", new QLineEdit);
        path->setPlaceholderText(tr("Type the path or host:path of a checkpoint or a run, or drop one on this window"));
        const auto openTyped = [this, path] {
            const QString typed = path->text().trimmed();
            if (!typed.isEmpty())
                this->workspace().openAddress(typed);
        };
        connect(path, &QLineEdit::returnPressed, this, openTyped);
        connect(&workspace, &Workspace::opened, path, &QLineEdit::clear);
        setFocusProxy(path);

        offerDemo();
        QWidget* middle = makePanel(column({Stretch{},
                                            row({mark, {name, 1}}, 18),
                                            m_first,
                                            actions,
                                            row({{path, 1}, makeButton(tr("Open"), openTyped)}),
                                            {new Card(tr("Recent"), {makeScrolling(column({m_list, Stretch{}}))}), 3},
                                            Stretch{}},
                                           16));
        middle->setMaximumWidth(940);
        setLayout(row({Stretch{}, {middle, 8}, Stretch{}}));
        connect(&recent, &RecentItems::changed, this, [this] { listRecent(); });
        listRecent();
    }

    ~StartPage() override {
        // A demo that is killed would leave its ranks behind.
        for (QProcess* demo : findChildren<QProcess*>()) {
            demo->disconnect(this);
            demo->terminate();
            demo->waitForFinished(10'000);
        }
    }

    bool available() const override { return false; }

private:
    void refresh(Selection::Changes) override {}

    void offerDemo() {
        m_first->showMessage(Tone::Note,
                             tr("Start with the folder that your trainer writes to: open it below, or drop it here. "
                                "If you have none at hand, the demo trains two small runs in about a minute."),
                             tr("Open the Demo"), [this] { openDemo(); });
    }

    /// The demo's last product shows that it has run before.
    void openDemo() {
        const QString folder =
            QStandardPaths::writableLocation(QStandardPaths::GenericDataLocation) + "/shardscope/demo";
        if (QFileInfo::exists(folder + "/merged.safetensors"))
            return workspace().openAddress(folder);
        auto* demo = new QProcess(this);
        connect(demo, &QProcess::finished, this, [=, this](int status) {
            demo->deleteLater();
            offerDemo();
            status == 0 ? workspace().openAddress(folder)
                        : emit workspace().failed(linesText(demo -> readAllStandardError().toStdString()).trimmed());
        });
        demo->start(workspace().localProgram(), {"demo", "--no-window", "--out", folder});
        m_first->showMessage(Tone::Note, tr("Training the demo's two runs in %1…").arg(printable(folder)), tr("Cancel"),
                             [demo] { demo->terminate(); });
    }

    void listRecent() {
        clearLayout(m_list);
        for (const QString& path : m_recent.paths()) {
            auto* where = new ElidedLabel("muted");
            where->setText(printable(path));
            QPushButton* open = makeButton(
                printable(QDir(path).dirName()).left(60).replace('&', "&&"),
                [this, path] { workspace().openAddress(path); }, "link");
            QPushButton* forget = makeButton(tr("Forget"), [this, path] { m_recent.forget(path); }, "link");
            m_list->addLayout(row({open, {where, 1}, forget}));
        }
        if (m_list->count() == 0)
            m_list->addWidget(makeLabel(tr("Checkpoints and runs that you open are listed here."), "muted"));
    }

    RecentItems& m_recent;
    Banner* m_first = named("first_step", new Banner);
    QBoxLayout* m_list = column({}, 0);
};

} // namespace

Page* makeStartPage(Workspace& workspace, RecentItems& recent, const QList<QAction*>& tiles) {
    return new StartPage(workspace, recent, tiles);
}

} // namespace shardscope
