// These tests hold every view to the window's own rules: room, names, keys, exports and help.

#include "tests/fixtures/planting.h"
#include "tests/views/driver.h"
#include "views/common/export.h"
#include "views/common/widgets.h"

using namespace shardscope;
using namespace shardscope::testing;

namespace {

/// Lists the labels and buttons on screen that lack the room for their text, and the controls without a name.
QStringList flawsIn(const QWidget& window) {
    QStringList flaws;
    for (const QWidget* widget : window.findChildren<QWidget*>()) {
        const auto* label = qobject_cast<const QLabel*>(widget);
        const auto* button = qobject_cast<const QAbstractButton*>(widget);
        const QString text = label ? label->text() : button ? button->text() : QString();
        if (!widget->isVisible())
            continue;
        const bool wraps = label && label->wordWrap();
        if (!text.isEmpty() && !dynamic_cast<const ElidedLabel*>(widget) &&
            (wraps ? widget->heightForWidth(widget->width()) > widget->height() + 1
                   : widget->fontMetrics().horizontalAdvance(text) > widget->width() ||
                         widget->fontMetrics().height() > widget->height()))
            flaws << "clipped: " + text;
        if ((widget->focusPolicy() & Qt::TabFocus) && !label && text.isEmpty() && widget->accessibleName().isEmpty())
            flaws << QString("nameless: %1 %2").arg(widget->metaObject()->className(), widget->objectName());
    }
    return flaws;
}

} // namespace

class TestFinish : public QObject {
    Q_OBJECT
    Scratch m_home;

private slots:
    void initTestCase() {
        qputenv("HOME", m_home.path().c_str());
        useHome(m_home.path());
    }

    void everyViewFitsASmallScreenAndTabsKeepTheirPlaces() {
        Driver driver(dataPath("runs/v1"));
        driver.window.resize(1280, 720);
        driver.settle();
        const auto placeOfTab = [&] { return driver.find<QWidget>("tab_tensor")->mapTo(&driver.window, QPoint()); };
        const QPoint place = placeOfTab();
        driver.window.workspace().openCheckpoint(refOf(zero2));
        driver.selection().setBaseline(refOf(checkpointCase("zero3-fp16-dp2")));
        for (const Page* page : driver.window.findChildren<Page*>()) {
            driver.window.showView(page->objectName());
            driver.settle();
            const QStringList flaws = flawsIn(driver.window);
            QVERIFY2(flaws.isEmpty(), qPrintable(page->objectName() + '\n' + flaws.join('\n')));
            QCOMPARE(std::pair(page->objectName(), driver.window.size()),
                     std::pair(page->objectName(), QSize(1280, 720)));
            QCOMPARE(placeOfTab(), place);
        }
    }

    void eachShortcutHasOneMeaning() {
        const Driver driver;
        QStringList keys;
        for (const QAction* action : driver.window.findChildren<QAction*>())
            if (!action->shortcut().isEmpty())
                keys << action->shortcut().toString();
        QVERIFY(keys.size() > 30);
        QCOMPARE(keys.removeDuplicates(), 0);
    }

    void theKeyboardLeadsFromAnAlertToItsLayer() {
        Driver driver(dataPath("runs/script-v1"));
        driver.press("Alt+3");
        driver.selection().setStep({{3, 0}});
        driver.settle();
        driver.press("F8");
        VERIFY_CONTAINS(driver.textIn("incident"), "Step 24");
        QVERIFY(driver.rowsOf("suspects").starts_with("blocks.2|"));
        QCOMPARE(driver.clicks(), 0);
    }

    void exportsKeepCurvesAndTextAsVectors() {
        Driver driver(dataPath("runs/v1"));
        QWidget& chart = *driver.find<QWidget>("loss");
        savePicture(chart, qt((m_home / "loss.SVG").string()));
        savePicture(chart, qt((m_home / "loss.pdf").string()));
        const std::string svg = readFile(m_home / "loss.SVG");
        VERIFY_CONTAINS(svg, "<polyline");
        VERIFY_CONTAINS(svg, ">validation</text>");
        QVERIFY(svg.find("<image") == std::string::npos);
        QVERIFY(readFile(m_home / "loss.pdf").find("/Subtype /Image") == std::string::npos);
    }

    void f1OpensTheManualAtEachView() {
        Driver driver(dataPath("runs/v1"));
        driver.window.workspace().openCheckpoint(refOf(zero2));
        driver.settle();
        for (const Page* page : driver.window.findChildren<Page*>()) {
            if (!page->available())
                continue;
            driver.window.showView(page->objectName());
            driver.window.activateWindow();
            driver.waitFor([&] { return driver.window.isActiveWindow(); }, "the window");
            driver.press("F1");
            const auto* manual = driver.find<QTextBrowser>("manual");
            QVERIFY2(manual->textCursor().blockFormat().headingLevel() >= (manual->source().hasFragment() ? 2 : 1),
                     qPrintable(manual->source().toString()));
            manual->window()->hide();
        }
    }
};

TEST_CLASS_WITH(TestFinish, runTests<TestFinish, QApplication>)
#include "test_finish.moc"
