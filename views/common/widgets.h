#pragma once

// Pages are put together from these small parts. Text from files and users is never read as markup.

#include "engine/support/finding.h"

#include <QBoxLayout>
#include <QFrame>
#include <QLabel>
#include <QPushButton>
#include <QScrollArea>
#include <QTimer>
#include <QTreeView>

#include <functional>
#include <variant>

class QComboBox;

namespace shardscope {

/// Prepares text for showing on one line. Control characters are escaped, as in the terminal.
QString qt(std::string_view text);
QString printable(const QString& text);
/// Prepares text whose line breaks are its own, such as a program's output.
QString linesText(std::string_view text);
QString errorText(const std::exception& error);
/// Leaves text as it is, so that it can be edited, copied or sent back.
inline QString verbatim(std::string_view text) {
    return QString::fromUtf8(text.data(), static_cast<qsizetype>(text.size()));
}
QString bytesText(Index bytes);
QString countText(Index count);
/// Returns a text such as "1.2 M".
QString shortCountText(Index count);
/// Returns a text such as "0.42 ms", "3.1 s" or "2 h 05 min".
QString durationText(double seconds);
/// Spells out NaN and Inf.
QString numberText(double value, int digits = 4);
/// The first line becomes a heading.
QString toolTipText(const QStringList& lines);
/// Shows a tool tip at a pixel of the widget. Without lines, it hides the tip.
void showToolTip(QWidget* widget, QPointF pixel, const QStringList& lines);
/// Puts the first few items each on a line, because they have commas of their own.
QString bulletsOf(std::vector<std::string> items, std::size_t most, std::string_view bullet = "•  ");

/// Acts once, a while after the last start().
struct Delay : QTimer {
    Delay(int milliseconds, std::function<void()> action);
};

/// Names a widget, for tests and accessibility tools to find it.
template <class Widget>
Widget* named(const QString& name, Widget* widget) {
    widget->setObjectName(name);
    return widget;
}

/// Picks a `look` of resources/theme/style.qss.
void setLook(QWidget* widget, const char* look);
/// The looks are display, title, heading, muted, caption, good, warning and bad.
QLabel* makeLabel(const QString& text = {}, const char* look = "");
/// Makes a label that wraps, and can be copied from.
QLabel* makeParagraph(const QString& text = {}, const char* look = "");
/// The looks are primary and link.
QPushButton* makeButton(const QString& text, std::function<void()> onClick, const char* look = "");
/// Makes the view flat, with rows that have one height and are selected as a unit.
QTreeView* makeTable(QAbstractItemModel* model, QTreeView* view = new QTreeView);
QScrollArea* makeScrolling(QLayout* content, QScrollArea* area = new QScrollArea);
/// Wraps a layout in a widget. The looks are card and strip.
QFrame* makePanel(QLayout* content, const char* look = "");

/// `onChosen` hears only of the user's choices.
QComboBox* makeChoice(const QString& name, const QStringList& items, std::function<void(int)> onChosen);
/// Draws a small square of colour, for a legend.
QPixmap swatchOf(const QColor& colour);
/// Says why a picture or a table is empty.
void drawPlaceholder(QPainter& painter, const QRect& area, const QString& text);

/// One line that gives up its middle when there is no room, for paths and tensor names.
class ElidedLabel : public QLabel {
public:
    explicit ElidedLabel(const char* look = "");
    QSize minimumSizeHint() const override { return {40, QLabel::minimumSizeHint().height()}; }

protected:
    void paintEvent(QPaintEvent* event) override;
    bool event(QEvent* event) override;
};

struct Stretch {};
/// A widget, a layout or a gap that takes spare room, with its share of that room.
struct LayoutItem {
    LayoutItem(QWidget* widget, int share = 0) : content(widget), stretch(share) {}
    LayoutItem(QLayout* layout, int share = 0) : content(layout), stretch(share) {}
    LayoutItem(Stretch) : stretch(1) {}
    std::variant<Stretch, QWidget*, QLayout*> content;
    int stretch;
};
QBoxLayout* row(std::initializer_list<LayoutItem> items, int spacing = 8, int margin = 0);
QBoxLayout* column(std::initializer_list<LayoutItem> items, int spacing = 8, int margin = 0);
/// Widgets with handles between them. Their shares are how they divide the room at first.
QWidget* makeSplitter(Qt::Orientation direction, std::initializer_list<LayoutItem> widgets);
/// Gives each control below the widget that has no text of its own a name for screen readers, from what stands by it.
void nameControlsIn(QWidget& widget);
/// Deletes all that a layout holds.
void clearLayout(QLayout* layout);

/// A surface with a heading, a note and controls beside it, and content below.
class Card : public QFrame {
public:
    explicit Card(const QString& title, std::initializer_list<LayoutItem> content = {});
    void setTitle(const QString& title);
    void setNote(const QString& note) { m_note->setText(note); }
    QString note() const { return m_note->text(); }
    /// The controls go at the right end of the heading.
    void addControls(std::initializer_list<LayoutItem> controls);
    QBoxLayout* body() const { return m_body; }

private:
    QLabel* m_title;
    QLabel* m_note;
    QBoxLayout* m_header;
    QBoxLayout* m_body;
};

enum class Tone { Note, Good, Warning, Bad };
Tone toneOf(Severity severity);
QColor colourOf(Tone tone);
/// Draws a disc or a triangle with a mark in it, so that colour is not the only cue.
QIcon iconOf(Tone tone);

/// A message in place, hidden until it has one.
class Banner : public QFrame {
public:
    explicit Banner(bool dismissible = false);
    /// An action adds a button beside the text.
    void showMessage(Tone tone, const QString& text, const QString& action = {}, std::function<void()> onAction = {});
    /// Adds another button, until the next message.
    void addSecondAction(const QString& action, std::function<void()> onAction);
    QString text() const { return isHidden() ? QString() : m_text->text(); }

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    Tone m_tone = Tone::Note;
    QLabel* m_text;
    QPushButton* m_action;
    QPushButton* m_second;
    std::function<void()> m_onAction;
    std::function<void()> m_onSecond;
};

} // namespace shardscope
