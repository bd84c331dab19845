#include "app/gui/window/manual.h"

#include "views/common/widgets.h"

#include <QDialog>
#include <QRegularExpression>
#include <QTextBlock>
#include <QTextBrowser>

namespace shardscope {
namespace {

QUrl pageAbout(const QString& view) {
    static const QHash<QString, QString> pages{
        {"runs", "guides/health.md#many-runs"},
        {"run", "runs.md#the-console"},
        {"health", "guides/health.md#from-a-spike-to-its-cause"},
        {"timeline", "guides/health.md#who-waits-for-whom"},
        {"compression", "guides/health.md#does-compression-hurt"},
        {"new_run", "runs.md#the-config"},
        {"new_script", "scripts.md"},
        {"shards", "guides/window.md#shards-what-is-in-each-file"},
        {"partitions", "guides/window.md#partitions-which-rank-owns-what"},
        {"tensor", "guides/window.md#tensor-the-values"},
        {"optimizer", "guides/window.md#optimizer-whether-training-is-healthy"},
        {"steps", "guides/window.md#steps-and-compare"},
        {"compare", "guides/window.md#steps-and-compare"},
        {"edit", "guides/window.md#edit-change-the-checkpoint"},
        {"reshape", "guides/window.md#reshape-and-merge"},
        {"jobs", "guides/window.md#reshape-and-merge"},
    };
    return "qrc:/manual/" + pages.value(view, "guides/window.md");
}

class ManualBrowser : public QTextBrowser {
public:
    ManualBrowser() {
        setObjectName("manual");
        setAccessibleName(tr("The manual"));
        setOpenLinks(false);
        document()->setDocumentMargin(20);
        connect(this, &QTextBrowser::anchorClicked, this, [this](const QUrl& link) {
            if (const QUrl page = source().resolved(link); page.scheme() == "qrc" && QFile::exists(':' + page.path()))
                setSource(page);
        });
        connect(this, &QTextBrowser::sourceChanged, this, &ManualBrowser::goToHeading, Qt::QueuedConnection);
    }

protected:
    /// The pictures show the window that the reader has in front of them, so the program does not hold them.
    QVariant loadResource(int type, const QUrl& name) override {
        static const QRegularExpression picture(R"(!\[[^\]]*\]\([^)]*\))");
        return QString::fromUtf8(QTextBrowser::loadResource(type, name).toByteArray()).remove(picture);
    }

private:
    /// Qt gives Markdown's headings no anchors.
    void goToHeading(const QUrl& page) {
        static const QRegularExpression punctuation(R"([^\w\- ])");
        for (QTextBlock block = document()->begin(); block.isValid(); block = block.next())
            if (block.blockFormat().headingLevel() > 0 &&
                block.text().toLower().remove(punctuation).replace(' ', '-') == page.fragment()) {
                moveCursor(QTextCursor::End);
                setTextCursor(QTextCursor(block));
            }
    }
};

} // namespace

void showManual(QWidget& window, const QString& view) {
    auto* browser = window.findChild<QTextBrowser*>("manual");
    if (!browser) {
        auto* dialog = new QDialog(&window);
        browser = new ManualBrowser;
        QPushButton* back = makeButton(QObject::tr("Back"), [browser] { browser->backward(); }, "link");
        back->setEnabled(false);
        QObject::connect(browser, &QTextBrowser::backwardAvailable, back, &QWidget::setEnabled);
        dialog->setWindowTitle(QObject::tr("Shardscope Manual"));
        dialog->setLayout(column({row({back, Stretch()}), browser}, 4, 8));
        dialog->resize(QSize(900, 760).boundedTo(window.size()));
    }
    browser->window()->show();
    browser->window()->raise();
    browser->setSource(pageAbout(view));
}

} // namespace shardscope
