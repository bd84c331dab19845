#include "views/common/widgets.h"

#include "engine/support/printable.h"
#include "engine/support/text.h"
#include "views/common/terms.h"
#include "views/common/theme.h"

#include <QComboBox>
#include <QEvent>
#include <QFormLayout>
#include <QHeaderView>
#include <QIconEngine>
#include <QPainter>
#include <QSplitter>
#include <QStyle>
#include <QStyledItemDelegate>
#include <QToolTip>

#include <array>
#include <cmath>

namespace shardscope {
namespace {

QBoxLayout* fill(QBoxLayout* layout, std::initializer_list<LayoutItem> items) {
    for (const LayoutItem& item : items) {
        if (auto* const* widget = std::get_if<QWidget*>(&item.content))
            layout->addWidget(*widget, item.stretch);
        else if (auto* const* inner = std::get_if<QLayout*>(&item.content))
            layout->addLayout(*inner, item.stretch);
        else
            layout->addStretch(item.stretch);
    }
    return layout;
}

QBoxLayout* makeBox(QBoxLayout::Direction direction, int spacing, int margin) {
    auto* layout = new QBoxLayout(direction);
    layout->setSpacing(spacing);
    layout->setContentsMargins(margin, margin, margin, margin);
    return layout;
}

/// Draws on demand, so that it follows the theme and the screen's density.
class ToneIcon : public QIconEngine {
public:
    explicit ToneIcon(Tone tone) : m_tone(tone) {}
    QIconEngine* clone() const override { return new ToneIcon(m_tone); }

    QPixmap pixmap(const QSize& size, QIcon::Mode mode, QIcon::State state) override {
        QPixmap result(size);
        result.fill(Qt::transparent);
        QPainter painter(&result);
        paint(&painter, result.rect(), mode, state);
        return result;
    }

    void paint(QPainter* painter, const QRect& area, QIcon::Mode, QIcon::State) override {
        painter->save();
        painter->setRenderHint(QPainter::Antialiasing);
        painter->translate(area.topLeft());
        painter->scale(area.width() / 16.0, area.height() / 16.0);
        painter->setPen(QPen(colourOf(m_tone), 2, Qt::SolidLine, Qt::RoundCap, Qt::RoundJoin));
        painter->setBrush(colourOf(m_tone));
        if (m_tone == Tone::Warning)
            painter->drawPolygon(QPolygonF{{8, 2}, {14.5, 13.5}, {1.5, 13.5}});
        else
            painter->drawEllipse(QPointF(8, 8), 6.5, 6.5);
        painter->setPen(QPen(theme().surface, 1.7, Qt::SolidLine, Qt::RoundCap));
        static const std::array<QList<QLineF>, 4> marks{{{{8, 4.8, 8, 4.9}, {8, 7.6, 8, 11.4}},
                                                         {{4.9, 8.3, 7, 10.4}, {7, 10.4, 11.1, 5.9}},
                                                         {{8, 5.6, 8, 9}, {8, 11.8, 8, 11.9}},
                                                         {{5.5, 5.5, 10.5, 10.5}, {10.5, 5.5, 5.5, 10.5}}}};
        painter->drawLines(marks[static_cast<std::size_t>(m_tone)]);
        painter->restore();
    }

private:
    Tone m_tone;
};

} // namespace

QString qt(std::string_view text) {
    return verbatim(printable(text));
}

QString printable(const QString& text) {
    return qt(text.toStdString());
}

QString linesText(std::string_view text) {
    std::vector<std::string> lines = split(text, '\n');
    // Tabs and Windows line endings cannot forge a line, so they are not escaped.
    for (std::string& line : lines) {
        std::ranges::replace(line, '\t', ' ');
        line = printable(std::string_view(line).substr(0, line.find_last_not_of('\r') + 1));
    }
    return verbatim(join(lines, "\n"));
}

QString errorText(const std::exception& error) {
    return verbatim(printableMessage(error));
}

QString bytesText(Index bytes) {
    return qt(formatBytes(bytes));
}

QString countText(Index count) {
    return qt(formatCount(count));
}

QString shortCountText(Index count) {
    if (count < 10'000)
        return countText(count);
    double value = static_cast<double>(count) / 1000;
    qsizetype unit = 0;
    for (; value >= 999.5 && unit < 3; ++unit)
        value /= 1000;
    return QString::number(value, 'g', 3) + ' ' + "kMBT"[unit];
}

QString durationText(double seconds) {
    if (!(seconds < 1e9))
        return numberText(seconds) + " s";
    if (seconds < 0.9995)
        return numberText(seconds * 1000, 3) + " ms";
    if (seconds < 99.5)
        return numberText(seconds, seconds < 9.995 ? 3 : 2) + " s";
    const Index minutes = std::llround(seconds / 60);
    return minutes < 60 ? QString("%1 min").arg(minutes)
                        : QString("%1 h %2 min").arg(minutes / 60).arg(minutes % 60, 2, 10, QChar('0'));
}

QString numberText(double value, int digits) {
    if (std::isfinite(value))
        return QString::number(value, 'g', digits);
    return std::isnan(value) ? "NaN" : value > 0 ? "Inf" : "-Inf";
}

QString toolTipText(const QStringList& lines) {
    QString text = "<p style='white-space:pre'><b>" + lines.value(0).toHtmlEscaped() + "</b>";
    for (const QString& line : lines.mid(1))
        text += "<br>" + line.toHtmlEscaped();
    return text + "</p>";
}

void showToolTip(QWidget* widget, QPointF pixel, const QStringList& lines) {
    QToolTip::showText(widget->mapToGlobal(pixel).toPoint(), lines.isEmpty() ? QString() : toolTipText(lines), widget);
}

QString bulletsOf(std::vector<std::string> items, std::size_t most, std::string_view bullet) {
    for (std::string& item : items)
        item = printable(item).insert(0, bullet);
    return verbatim(join(shortened(std::move(items), most), "\n"));
}

Delay::Delay(int milliseconds, std::function<void()> action) {
    setSingleShot(true);
    setInterval(milliseconds);
    callOnTimeout(this, std::move(action));
}

void setLook(QWidget* widget, const char* look) {
    if (widget->property("look").toString() == look)
        return;
    widget->setProperty("look", look);
    if (widget->testAttribute(Qt::WA_WState_Polished)) {
        widget->style()->unpolish(widget);
        widget->style()->polish(widget);
    }
}

QLabel* makeLabel(const QString& text, const char* look) {
    auto* label = new QLabel;
    label->setTextFormat(Qt::PlainText);
    label->setText(text);
    setLook(label, look);
    return label;
}

QLabel* makeParagraph(const QString& text, const char* look) {
    QLabel* label = makeLabel(text, look);
    label->setWordWrap(true);
    // Without this, a long path, which has nowhere to break, would widen the window.
    label->setMinimumWidth(40);
    label->setTextInteractionFlags(Qt::TextSelectableByMouse);
    return label;
}

QPushButton* makeButton(const QString& text, std::function<void()> onClick, const char* look) {
    auto* button = new QPushButton(text);
    setLook(button, look);
    button->setCursor(Qt::PointingHandCursor);
    button->setFocusPolicy(Qt::TabFocus);
    QObject::connect(button, &QPushButton::clicked, button, std::move(onClick));
    return button;
}

QTreeView* makeTable(QAbstractItemModel* model, QTreeView* view) {
    view->setModel(model);
    view->setRootIsDecorated(false);
    view->setUniformRowHeights(true);
    view->setAllColumnsShowFocus(true);
    view->setEditTriggers(QAbstractItemView::NoEditTriggers);
    view->setTextElideMode(Qt::ElideMiddle);
    view->header()->setSectionsMovable(false);
    view->header()->setResizeContentsPrecision(100);
    return view;
}

QComboBox* makeChoice(const QString& name, const QStringList& items, std::function<void(int)> onChosen) {
    auto* choice = named(name, new QComboBox);
    choice->addItems(items);
    choice->setSizeAdjustPolicy(QComboBox::AdjustToContents);
    // The default delegate ignores the style sheet's padding.
    choice->setItemDelegate(new QStyledItemDelegate(choice));
    QObject::connect(choice, &QComboBox::activated, choice, std::move(onChosen));
    return choice;
}

QPixmap swatchOf(const QColor& colour) {
    QPixmap swatch(20, 20);
    swatch.setDevicePixelRatio(2);
    swatch.fill(Qt::transparent);
    QPainter painter(&swatch);
    painter.setRenderHint(QPainter::Antialiasing);
    painter.setPen(Qt::NoPen);
    painter.setBrush(colour);
    painter.drawRoundedRect(QRectF(0, 0, 10, 10), 2.5, 2.5);
    return swatch;
}

void drawPlaceholder(QPainter& painter, const QRect& area, const QString& text) {
    painter.setPen(theme().muted);
    painter.drawText(area.adjusted(24, 0, -24, 0), Qt::AlignCenter | Qt::TextWordWrap, text);
}

QFrame* makePanel(QLayout* content, const char* look) {
    auto* panel = new QFrame;
    setLook(panel, look);
    panel->setLayout(content);
    return panel;
}

QScrollArea* makeScrolling(QLayout* content, QScrollArea* area) {
    setLook(area->viewport(), "clear");
    area->setWidget(makePanel(content, "clear"));
    area->setWidgetResizable(true);
    area->setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
    area->setFocusPolicy(Qt::NoFocus);
    return area;
}

ElidedLabel::ElidedLabel(const char* look) {
    setTextFormat(Qt::PlainText);
    setLook(this, look);
}

void ElidedLabel::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    painter.drawText(rect(), static_cast<int>(alignment()) | Qt::TextSingleLine,
                     fontMetrics().elidedText(text(), Qt::ElideMiddle, width() + 1));
}

bool ElidedLabel::event(QEvent* event) {
    if (event->type() == QEvent::ToolTip)
        setToolTip(sizeHint().width() > width() ? toolTipText({text()}) : QString());
    return QLabel::event(event);
}

QBoxLayout* row(std::initializer_list<LayoutItem> items, int spacing, int margin) {
    return fill(makeBox(QBoxLayout::LeftToRight, spacing, margin), items);
}

QBoxLayout* column(std::initializer_list<LayoutItem> items, int spacing, int margin) {
    return fill(makeBox(QBoxLayout::TopToBottom, spacing, margin), items);
}

QWidget* makeSplitter(Qt::Orientation direction, std::initializer_list<LayoutItem> widgets) {
    auto* splitter = new QSplitter(direction);
    splitter->setChildrenCollapsible(false);
    QList<int> sizes;
    for (const LayoutItem& item : widgets) {
        splitter->addWidget(std::get<QWidget*>(item.content));
        // The sizes are far more than the room, so that they shrink in proportion.
        sizes << 1000 * item.stretch;
    }
    splitter->setSizes(sizes);
    return splitter;
}

void nameControlsIn(QWidget& widget) {
    for (const QFormLayout* form : widget.findChildren<QFormLayout*>())
        for (int line = 0; line < form->rowCount(); ++line) {
            const QLayoutItem* label = form->itemAt(line, QFormLayout::LabelRole);
            const QLayoutItem* field = form->itemAt(line, QFormLayout::FieldRole);
            if (const auto* text = label ? qobject_cast<QLabel*>(label->widget()) : nullptr;
                text && field && field->widget() && field->widget()->accessibleName().isEmpty())
                field->widget()->setAccessibleName(text->text());
        }
    for (QWidget* control : widget.findChildren<QWidget*>()) {
        const auto* button = qobject_cast<QAbstractButton*>(control);
        if (control->focusPolicy() == Qt::NoFocus || !control->accessibleName().isEmpty() ||
            (button && button->text().size() > 1))
            continue;
        QString name = control->property("placeholderText").toString();
        name = name.isEmpty() ? control->property("prefix").toString().remove(':').trimmed() : name;
        name = button && !control->toolTip().isEmpty() ? control->toolTip() : name;
        for (const QWidget* owner = control; owner && name.isEmpty(); owner = owner->parentWidget())
            name = !owner->accessibleName().isEmpty() || owner->objectName().startsWith("qt_")
                       ? owner->accessibleName()
                       : owner->objectName().replace('_', ' ');
        control->setAccessibleName(name);
    }
}

void clearLayout(QLayout* layout) {
    while (QLayoutItem* item = layout->takeAt(0)) {
        if (QWidget* widget = item->widget()) {
            // The widget is deleted later, because its own click may be what clears the layout.
            widget->hide();
            widget->deleteLater();
        } else if (item->layout()) {
            clearLayout(item->layout());
        }
        delete item;
    }
}

Card::Card(const QString& title, std::initializer_list<LayoutItem> content)
    : m_title(new ElidedLabel("heading")), m_note(new ElidedLabel("muted")), m_header(row({m_title, {m_note, 1}}, 10)),
      m_body(column(content)) {
    setLook(this, "card");
    setTitle(title);
    m_note->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    setLayout(column({m_header, {m_body, 1}}, 10));
    layout()->setContentsMargins(16, 12, 16, 14);
}

void Card::setTitle(const QString& title) {
    m_title->setText(title);
    m_title->setToolTip(explanationOf(title));
    setAccessibleName(title);
}

void Card::addControls(std::initializer_list<LayoutItem> controls) {
    fill(m_header, controls);
}

Tone toneOf(Severity severity) {
    return severity == Severity::Error ? Tone::Bad : severity == Severity::Warning ? Tone::Warning : Tone::Note;
}

QColor colourOf(Tone tone) {
    return std::array{theme().accent, theme().good, theme().warning, theme().bad}[static_cast<std::size_t>(tone)];
}

QIcon iconOf(Tone tone) {
    return QIcon(new ToneIcon(tone));
}

Banner::Banner(bool dismissible) : m_text(makeParagraph()) {
    // The action is copied, because it may show another message.
    m_action = makeButton({}, [this] { std::invoke(std::function<void()>(m_onAction)); });
    m_second = makeButton({}, [this] { std::invoke(std::function<void()>(m_onSecond)); });
    QBoxLayout* content = row({{m_text, 1}, m_action, m_second});
    content->setContentsMargins(36, 8, 10, 8);
    if (dismissible)
        content->addWidget(makeButton(tr("Dismiss"), [this] { hide(); }, "link"));
    setLayout(content);
    m_second->hide();
    hide();
}

void Banner::showMessage(Tone tone, const QString& text, const QString& action, std::function<void()> onAction) {
    m_tone = tone;
    setLook(this, std::array{"noteBanner", "goodBanner", "warningBanner", "badBanner"}[static_cast<std::size_t>(tone)]);
    m_text->setText(text);
    m_action->setText(action);
    m_action->setVisible(!action.isEmpty());
    m_onAction = std::move(onAction);
    // A banner is shown again and again while a run goes on, and hiding a button would take its focus away.
    m_onSecond = {};
    QMetaObject::invokeMethod(this, [this] { m_second->setVisible(m_onSecond != nullptr); }, Qt::QueuedConnection);
    show();
    update();
}

void Banner::addSecondAction(const QString& action, std::function<void()> onAction) {
    m_second->setText(action);
    m_second->show();
    m_onSecond = std::move(onAction);
}

void Banner::paintEvent(QPaintEvent* event) {
    QFrame::paintEvent(event);
    QPainter painter(this);
    iconOf(m_tone).paint(&painter, {12, height() > 56 ? 9 : (height() - 16) / 2, 16, 16});
}

} // namespace shardscope
