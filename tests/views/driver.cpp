#include "tests/views/driver.h"

#include "views/common/theme.h"

#include "tests/fixtures/testing.h"

#include <QAbstractButton>
#include <QAbstractItemView>
#include <QApplication>
#include <QComboBox>
#include <QLabel>

namespace shardscope::testing {

Driver::Driver(const fs::path& path, const QString& view) : window({programPath().c_str(), "serve"}) {
    // The offscreen platform remarks on every hint that a desktop would take.
    static const QtMessageHandler passOn =
        qInstallMessageHandler([](QtMsgType type, const QMessageLogContext& context, const QString& text) {
            if (!text.startsWith("This plugin does not support"))
                passOn(type, context, text);
        });
    window.show();
    if (!path.empty())
        window.workspace().open(path, view);
    waitFor([this] { return window.isActiveWindow(); }, "the window");
    settle();
}

void Driver::waitFor(const std::function<bool()>& condition, const char* what) {
    if (!QTest::qWaitFor(condition, 60'000))
        fail("waited in vain for {}; the window says:\n{}", what, textIn({}));
}

void Driver::settle() {
    int calmTurns = 0;
    waitFor(
        [&] {
            return (calmTurns =
                        window.currentPage()->loaded() && window.workspace().backend().idle() ? calmTurns + 1 : 0) > 2;
        },
        "the page to load");
}

QWidget* Driver::findShown(const QString& name, const std::function<bool(QWidget*)>& fits) {
    for (QWidget* widget : window.findChildren<QWidget*>(name))
        if (widget->isVisible() && fits(widget))
            return widget;
    fail("no such '{}' is on screen; the window says:\n{}", name.toStdString(), textIn({}));
}

std::string Driver::textIn(const QString& name) {
    QWidget* widget = name.isEmpty() ? &window : find<QWidget>(name);
    QStringList texts;
    for (const QLabel* label : widget->findChildren<QLabel*>() + QList{qobject_cast<QLabel*>(widget)})
        if (label && label->isVisible())
            texts << label->text();
    return texts.join('\n').toStdString();
}

std::string Driver::rowsOf(const QString& table) {
    std::string text;
    for (const QStringList& cells : tableOf(*find<QAbstractItemView>(table)->model()).mid(1))
        text += cells.join('|').toStdString() + '\n';
    return text;
}

QImage Driver::pictureOf(const QString& name) {
    return find<QWidget>(name)->grab().toImage();
}

void Driver::click(const QString& name) {
    auto* button = find<QAbstractButton>(name);
    if (!button->isEnabled())
        fail("'{}' is disabled; the window says:\n{}", name.toStdString(), textIn({}));
    clickAt(button, QPointF(8, button->height() / 2.0));
}

void Driver::clickButton(const QString& text) {
    QWidget* button = findShown(
        {}, [&](QWidget* widget) { return widget->inherits("QAbstractButton") && widget->property("text") == text; });
    clickAt(button, button->rect().center());
}

void Driver::clickAt(QWidget* widget, QPointF point, bool twice) {
    ++m_clicks;
    QTest::mouseClick(widget, Qt::LeftButton, {}, point.toPoint());
    if (twice)
        QTest::mouseDClick(widget, Qt::LeftButton, {}, point.toPoint());
    settle();
}

void Driver::clickRow(const QString& table, const QString& text, bool twice) {
    auto* view = find<QAbstractItemView>(table);
    const QAbstractItemModel& model = *view->model();
    for (int column = 0; column < model.columnCount(); ++column) {
        for (const QModelIndex& index :
             model.match(model.index(0, column), Qt::DisplayRole, text, 1, Qt::MatchContains | Qt::MatchRecursive)) {
            view->scrollTo(index);
            clickAt(view->viewport(), view->visualRect(index).center(), twice);
            return;
        }
    }
    fail("no row has '{}':\n{}", text.toStdString(), rowsOf(table));
}

void Driver::choose(const QString& list, const QString& item) {
    auto* box = find<QComboBox>(list);
    const int wanted = box->findText(item);
    if (wanted < 0)
        fail("'{}' does not offer '{}'", list.toStdString(), item.toStdString());
    for (int steps = wanted - box->currentIndex(), step = 0; step < std::abs(steps); ++step)
        QTest::keyClick(box, steps > 0 ? Qt::Key_Down : Qt::Key_Up);
    settle();
}

void Driver::type(const QString& name, const QString& text) {
    QWidget* field = find<QWidget>(name);
    field->setFocus();
    QTest::keySequence(field, QKeySequence::SelectAll);
    QTest::keyClick(field, Qt::Key_Delete);
    for (const QChar letter : text)
        QTest::sendKeyEvent(QTest::Click, field, letter == '\n' ? Qt::Key_Return : Qt::Key_unknown, QString(letter),
                            {});
    settle();
}

void Driver::press(const char* keys) {
    QTest::keySequence(window.focusWidget() ? window.focusWidget() : &window, QKeySequence(keys));
    settle();
}

void Driver::turnWheel(QWidget* widget, QPointF point, int notches) {
    QWheelEvent event(point, widget->mapToGlobal(point), {}, {0, 120 * notches}, {}, {}, Qt::NoScrollPhase, false);
    QApplication::sendEvent(widget, &event);
}

void useHome(const fs::path& home) {
    qputenv("XDG_STATE_HOME", home.c_str());
    qputenv("XDG_CONFIG_HOME", home.c_str());
    QApplication::setOrganizationName("shardscope");
    applyTheme(false);
}

} // namespace shardscope::testing
