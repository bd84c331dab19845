#include "views/inspector/parts.h"

#include "engine/support/text.h"
#include "engine/support/topology_text.h"
#include "views/common/paths.h"
#include "views/common/theme.h"
#include "views/common/workspace.h"

#include <QMouseEvent>
#include <QPainter>

#include <numeric>

#include <fmt/format.h>

namespace shardscope {
namespace {

constexpr std::size_t maxFindingsShown = 40;

QString rangeText(Index begin, Index end) {
    return end - begin == 1 ? countText(begin) : countText(begin) + "–" + countText(end - 1);
}

QString placeText(const Finding& finding) {
    QStringList parts;
    if (finding.rank)
        parts << QObject::tr("rank %1").arg(*finding.rank);
    if (!finding.file.empty())
        parts << qt(finding.file);
    if (!finding.tensors.empty())
        parts << qt(joinFirst(finding.tensors, 3));
    return parts.join("  ·  ");
}

void landOn(Workspace& workspace, const Finding& finding) {
    Selection& selection = workspace.selection();
    const bool aboutValues = !finding.tensors.empty() && (finding.elementBegin || finding.file.empty());
    if (!finding.tensors.empty())
        selection.setElement(finding.tensors.front(), finding.role, finding.elementBegin);
    selection.setRank(finding.rank);
    emit workspace.viewRequested(aboutValues ? "tensor" : "shards");
}

/// A repair that has left NaN behind needs an earlier checkpoint, so its button then asks for one.
QPushButton* makeFixButton(Workspace& workspace, const Finding& finding) {
    std::vector<Edit> fix;
    for (const Json& entry : finding.fix)
        fix.push_back(fromJson<Edit>(entry));
    const std::vector<Edit>& edits = workspace.selection().checkpoint().edits;
    const bool needsInput = fix.front().edit == EditKind::RepairWeights && std::ranges::count(edits, fix.front()) > 0;
    const auto apply = [&workspace, fix, needsInput] {
        const QString from = needsInput ? choosePath(workspace, nullptr, QObject::tr("An Earlier Checkpoint"),
                                                     PathChoice::Folder, verbatim(workspace.selection().series()))
                                        : QString();
        if (!needsInput || !from.isEmpty())
            workspace.addEdits(fix, from.toStdString());
    };
    QPushButton* button =
        named("fix", makeButton(needsInput ? QObject::tr("Fix From…") : QObject::tr("Fix"), apply, "link"));
    button->setToolTip(QObject::tr("Add the fix to the list of edits. Nothing is written yet."));
    return button;
}

class FindingRow : public QFrame {
public:
    FindingRow(Tone tone, const QString& message, const QString& advice, const QString& place,
               std::function<void()> onClick, QPushButton* fix = nullptr)
        : m_tone(tone), m_onClick(std::move(onClick)) {
        setObjectName("finding");
        QBoxLayout* words = column({}, 2);
        for (const auto& [text, look] : {std::pair{message, ""}, {advice, "muted"}, {place, "caption"}}) {
            if (text.isEmpty())
                continue;
            QLabel* label = makeParagraph(text.left(2000), look);
            label->setAttribute(Qt::WA_TransparentForMouseEvents, m_onClick != nullptr);
            words->addWidget(label);
        }
        QBoxLayout* content = row({{words, 1}});
        content->setContentsMargins(32, 6, 4, 6);
        if (fix)
            content->addWidget(fix, 0, Qt::AlignTop);
        if (m_onClick) {
            setLook(this, "clickable");
            setCursor(Qt::PointingHandCursor);
            content->addWidget(makeButton(tr("Show"), m_onClick, "link"), 0, Qt::AlignTop);
        }
        setLayout(content);
    }

protected:
    void paintEvent(QPaintEvent* event) override {
        QFrame::paintEvent(event);
        QPainter painter(this);
        iconOf(m_tone).paint(&painter, {8, 6, 16, 16});
    }
    void mouseReleaseEvent(QMouseEvent* event) override {
        if (m_onClick && event->button() == Qt::LeftButton && rect().contains(event->pos()))
            m_onClick();
    }

private:
    Tone m_tone;
    std::function<void()> m_onClick;
};

} // namespace

Index elementCount(const std::vector<Index>& shape) {
    return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

std::vector<Index> indexOfElement(Index element, const std::vector<Index>& shape) {
    std::vector<Index> index(shape.size());
    for (std::size_t axis = shape.size(); axis-- > 0; element /= shape[axis])
        index[axis] = element % shape[axis];
    return index;
}

std::optional<Index> elementAt(const std::vector<Index>& index, const std::vector<Index>& shape) {
    if (index.size() != shape.size())
        return {};
    Index element = 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        if (index[axis] < -shape[axis] || index[axis] >= shape[axis])
            return {};
        element = element * shape[axis] + (index[axis] + shape[axis]) % shape[axis];
    }
    return element;
}

QString shapeText(const std::vector<Index>& shape) {
    return shape.empty() ? QObject::tr("scalar") : verbatim(fmt::format("{}", fmt::join(shape, " × ")));
}

QString indexText(const std::vector<Index>& index) {
    return verbatim(fmt::format("[{}]", fmt::join(index, ", ")));
}

QString countedText(Index count, std::string_view noun) {
    return qt(counted(count, noun));
}

QString topologyText(const Topology& topology) {
    return qt(describeRanks(topology));
}

QString leafText(const std::string& path) {
    return qt(path).section('/', -1, -1, QString::SectionSkipEmpty);
}

QString jsonText(const Json& value) {
    if (value.isNull())
        return "None";
    if (value.isNumber() && !value.isInteger())
        return numberText(value.number(), 8);
    return (value.isString() ? qt(value.string()) : qt(toText(value)).replace(',', ", ")).left(300);
}

QString elementsText(const PieceInfo& piece) {
    if (piece.elements == piece.elementEnd - piece.elementBegin)
        return rangeText(piece.elementBegin, piece.elementEnd);
    QStringList boxes;
    const std::vector<Index>& numbers = piece.rectangles;
    for (std::size_t at = 0; at < numbers.size() && boxes.size() < 3; at += 4)
        boxes << QString("[%1:%2, %3:%4]")
                     .arg(numbers[at])
                     .arg(numbers[at] + numbers[at + 2])
                     .arg(numbers[at + 1])
                     .arg(numbers[at + 1] + numbers[at + 3]);
    return boxes.join(' ') + (numbers.size() > 12 ? " …" : "");
}

QString byteRangeText(const PieceInfo& piece) {
    return piece.byteOffset ? rangeText(*piece.byteOffset, *piece.byteOffset + piece.end - piece.begin)
                            : QObject::tr("unreadable");
}

QStringList pieceLines(const PieceInfo& piece) {
    const QStringList uses{qt(piece.tensor), QObject::tr("Headers and metadata"), QObject::tr("Padding"),
                           QObject::tr("Storage that no tensor uses"), QObject::tr("Unreadable")};
    QStringList lines{uses[static_cast<int>(piece.use)]};
    if (piece.use == ByteUse::Tensor)
        lines << qt(piece.role) + ", " + qt(piece.dtype) +
                     (piece.replica > 0 ? QObject::tr(", copy %1").arg(piece.replica + 1) : "")
              << QObject::tr("Elements %1 (%2)").arg(elementsText(piece), countText(piece.elements));
    lines << QObject::tr("Rank %1: ").arg(piece.rank) + qt(piece.file) +
                 (piece.status == "ok" ? "" : " (" + qt(piece.status) + ")");
    if (piece.byteOffset)
        lines << QObject::tr("Bytes %1 (%2)").arg(byteRangeText(piece), bytesText(piece.end - piece.begin));
    return lines;
}

const Finding* nonFiniteErrorIn(const std::vector<Finding>& findings) {
    const auto found = std::ranges::find_if(findings, [](const Finding& finding) {
        return finding.severity == Severity::Error && finding.code == "non_finite";
    });
    return found == findings.end() ? nullptr : &*found;
}

QColor roleColour(std::string_view role) {
    static constexpr std::array<std::pair<std::string_view, int>, 6> known{
        {{"master", 0}, {"exp_avg", 1}, {"exp_avg_sq", 2}, {"weight", 4}, {"worker_error", 3}, {"server_error", 6}}};
    for (const auto& [name, series] : known)
        if (name == role)
            return theme().series(series);
    return theme().series(role.size() % 2 == 0 ? 7 : 5);
}

QColor colourOf(ByteUse use) {
    const Theme& t = theme();
    if (use == ByteUse::Lost)
        return t.tint(t.bad, 0.25);
    return use == ByteUse::Header ? t.subtle : t.tint(t.muted, use == ByteUse::Padding ? 0.42 : 0.26);
}

void hatch(QPainter& painter, const QRectF& area, const QColor& colour, Qt::BrushStyle style) {
    painter.setRenderHint(QPainter::NonCosmeticBrushPatterns);
    painter.fillRect(area, QBrush(colour, style));
}

Legend::Legend() {
    setFixedHeight(18);
    setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
}

void Legend::setKeys(std::vector<Key> keys, QStringList scale) {
    m_keys = std::move(keys);
    m_scale = std::move(scale);
    update();
}

QStringList Legend::texts() const {
    QStringList texts = m_scale;
    for (const Key& key : m_keys)
        texts << key.text;
    return texts;
}

void Legend::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    painter.setFont(smallFont());
    painter.setPen(theme().muted);
    int x = 0;
    const auto write = [&](const QString& text, int gap) {
        painter.drawText(QRect(x, 0, width(), height()), Qt::AlignVCenter | Qt::TextSingleLine, text);
        x += painter.fontMetrics().horizontalAdvance(text) + gap;
    };
    if (m_scale.size() == 2) {
        write(m_scale[0], 6);
        for (int step = 0; step < 120; ++step)
            painter.fillRect(x++, 4, 1, 10, QColor(sequentialColour(step / 119.0)));
        x += 6;
        write(m_scale[1], 20);
    }
    for (const Key& key : m_keys) {
        if (x + 15 + painter.fontMetrics().horizontalAdvance(key.text) > width())
            break;
        if (key.colour.isValid()) {
            painter.drawPixmap(x, 4, swatchOf(key.colour));
            hatch(painter, QRectF(x, 4, 10, 10), theme().muted, key.hatching);
            x += 15;
        }
        write(key.text, 14);
    }
}

FindingList::FindingList(Workspace& workspace, int maxHeight)
    : m_workspace(workspace), m_list(column({}, 0)), m_maxHeight(maxHeight) {
    setObjectName("findings");
    makeScrolling(column({m_list, Stretch{}}, 0), this);
}

void FindingList::setFindings(const std::vector<Finding>& findings, const QString& allClear) {
    clearLayout(m_list);
    const auto add = [this](FindingRow* row) {
        m_list->addWidget(row);
        row->show();
    };
    std::vector<const Finding*> worstFirst;
    for (const Finding& finding : findings)
        worstFirst.push_back(&finding);
    std::ranges::stable_sort(worstFirst, std::greater(), &Finding::severity);
    worstFirst.resize(std::min(findings.size(), maxFindingsShown));
    for (const Finding* finding : worstFirst) {
        std::function<void()> onClick;
        if (m_linked && (finding->rank || !finding->tensors.empty()))
            onClick = [this, finding = *finding] { landOn(m_workspace, finding); };
        add(new FindingRow(toneOf(finding->severity), qt(finding->message), qt(finding->advice), placeText(*finding),
                           onClick,
                           m_linked && !finding->fix.empty() ? makeFixButton(m_workspace, *finding) : nullptr));
    }
    if (findings.size() > maxFindingsShown)
        add(new FindingRow(
            Tone::Note,
            tr("%1 more. The command line's --json lists them all.").arg(findings.size() - maxFindingsShown), {}, {},
            {}));
    if (findings.empty() && !allClear.isEmpty())
        add(new FindingRow(Tone::Good, allClear, {}, {}, {}));
    fitHeight();
}

void FindingList::resizeEvent(QResizeEvent* event) {
    QScrollArea::resizeEvent(event);
    if (event->size().width() != event->oldSize().width())
        fitHeight();
}

void FindingList::fitHeight() {
    widget()->layout()->invalidate();
    setFixedHeight(std::clamp(widget()->heightForWidth(width()) + 2, 2, m_maxHeight));
}

} // namespace shardscope
