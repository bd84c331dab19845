#include "engine/messages/analysis.h"
#include "engine/support/text.h"
#include "views/common/paths.h"
#include "views/common/table.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"
#include "views/inspector/side_by_side.h"

#include <QCheckBox>
#include <QRegularExpression>

#include <cmath>
#include <span>

namespace shardscope {
namespace {

/// Leaves out the folders that the two paths share.
QString tailOf(const std::string& path, const std::string& other) {
    const auto shared = static_cast<std::size_t>(std::ranges::mismatch(path, other).in1 - path.begin());
    return qt(path.substr(path.rfind('/', shared) + 1));
}

class ComparePage : public CheckpointPage {
public:
    explicit ComparePage(Workspace& workspace) : CheckpointPage(workspace, "compare", tr("Compare")) {
        m_other->edit()->setPlaceholderText(
            tr("The path of another checkpoint, in any format and on any number of ranks"));
        const auto start = [this] {
            if (m_other->path() == selection().baseline().path)
                compare();
            else
                selection().setBaseline({.path = m_other->path()});
        };
        for (QLineEdit* field : {m_other->edit(), m_absolute, m_relative})
            connect(field, &QLineEdit::returnPressed, this, start);
        connect(m_weightsOnly, &QCheckBox::clicked, this, start);
        for (QLineEdit* field : {m_absolute, m_relative}) {
            field->setPlaceholderText(field == m_absolute ? tr("absolute") : tr("relative"));
            field->setFixedWidth(80);
        }
        m_absolute->setToolTip(tr("Values count as equal if they differ by at most this"));
        m_relative->setToolTip(tr("Values count as equal if they differ by at most this share of the other's"));
        QWidget* form = makePanel(row({{m_other, 1},
                                       makeLabel(tr("Tolerance"), "muted"),
                                       m_absolute,
                                       m_relative,
                                       m_weightsOnly,
                                       named("start_comparing", makeButton(tr("Compare"), start, "primary"))},
                                      8, 10),
                                  "card");
        auto* differences = new Card(tr("Tensors that differ"), {m_table});
        differences->setNote(tr("The largest difference comes first. Double-click one to see its elements."));
        setLayout(column({form, m_verdict, {makeSplitter(Qt::Vertical, {{differences, 4}, {m_maps, 5}}), 1}}));
        m_table->onPicked = [this](int row) {
            select(m_differences[row]);
            showMaps(m_differences[row]);
        };
        m_table->onOpened = [this](int row) {
            select(m_differences[row]);
            emit this->workspace().viewRequested("tensor");
        };
    }

    Table table() const override { return m_table->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (changes & Selection::Baseline)
            m_other->edit()->setText(verbatim(selection().baseline().path));
        if (changes & (Selection::Baseline | Selection::Checkpoint))
            compare();
    }

private:
    TableView* makeDifferenceTable() {
        const auto at = [this](int row) -> const TensorDifference& { return m_differences[row]; };
        const auto figure = [at](double TensorDifference::* member) {
            return [at, member](int row) {
                return at(row).mismatch.empty() ? Cell{numberText(at(row).*member, 6), at(row).*member} : Cell();
            };
        };
        return new TableView(
            "differences",
            {{tr("Tensor"), 260, Column::Left,
              [at](int row) {
                  return Cell{qt(at(row).name) + (at(row).mismatch.empty() ? "" : ": " + qt(at(row).mismatch))};
              }},
             {tr("Role"), 88, Column::Left, [at](int row) { return Cell{qt(at(row).role)}; }},
             {tr("Differing"), 88, Column::Right,
              [at](int row) {
                  Cell cell = countCell(at(row).differing);
                  cell.bar = static_cast<double>(at(row).differing) /
                             static_cast<double>(std::max<Index>(elementCount(at(row).shape), 1));
                  return at(row).mismatch.empty() ? cell : Cell();
              },
              tr("Elements that are not equal; the bar is their share")},
             {tr("Largest difference"), 128, Column::Right,
              [this, at](int row) {
                  return at(row).mismatch.empty() ? numberCell(at(row).maxAbsolute, m_largest) : Cell();
              }},
             {tr("At"), 104, Column::Right,
              [at](int row) { return Cell{at(row).mismatch.empty() ? indexText(at(row).maxAbsoluteAt) : QString()}; }},
             {tr("Here"), 108, Column::Right, figure(&TensorDifference::a)},
             {tr("There"), 108, Column::Right, figure(&TensorDifference::b)},
             {tr("Largest relative"), 0, Column::Right, figure(&TensorDifference::maxRelative)}});
    }

    static std::optional<double> toleranceIn(const QLineEdit& field) {
        bool isNumber = true;
        const double value = field.text().trimmed().isEmpty() ? 0 : field.text().toDouble(&isNumber);
        return isNumber && value >= 0 ? std::optional(value) : std::nullopt;
    }

    void compare() {
        m_comparing = {};
        m_table->setRowCount(0);
        m_table->setPlaceholder({});
        m_verdict->hide();
        m_maps->hide();
        if (!selection().hasCheckpoint() || selection().baseline().path.empty()) {
            m_table->setPlaceholder(
                tr("Name another checkpoint above. Tensors are matched by name, however they are sharded."));
            return;
        }
        const std::optional<double> absolute = toleranceIn(*m_absolute);
        const std::optional<double> relative = toleranceIn(*m_relative);
        if (!absolute || !relative)
            return m_verdict->showMessage(Tone::Bad, tr("A tolerance is a number such as 1e-6."));
        m_verdict->showMessage(Tone::Note, tr("Comparing every value…"), tr("Cancel"), [this] {
            m_comparing = {};
            m_verdict->hide();
        });
        m_comparing = backend().send(
            DiffRequest{selection().checkpoint(), selection().baseline(), *absolute, *relative,
                        m_weightsOnly->isChecked()},
            [this](DiffReply diff) { report(std::move(diff)); },
            [this](const QString& error) { m_verdict->showMessage(Tone::Bad, error); });
    }

    void report(DiffReply diff) {
        const QString compared =
            tr("%1 with %2")
                .arg(countedText(diff.tensorsCompared, "tensor"), countedText(diff.elementsCompared, "value"));
        QStringList lines{
            diff.identical ? tr("Equal, bit for bit: %1.").arg(compared)
            : diff.equal   ? tr("Equal within the tolerance: %1.").arg(compared)
            : diff.differences.empty()
                ? tr("Not equal, although the values of %1 agree.").arg(countedText(diff.tensorsCompared, "tensor"))
                : tr("Not equal. Of %1, %2 differ.")
                      .arg(countedText(diff.tensorsCompared, "tensor"), countText(std::ssize(diff.differences)))};
        lines.back() += tr(" Here is %1, and there is %2.").arg(tailOf(diff.a, diff.b), tailOf(diff.b, diff.a));
        m_verdict->setToolTip(toolTipText({tr("Here: ") + qt(diff.a), tr("There: ") + qt(diff.b)}));
        for (const Finding& finding : std::span(diff.findings).first(std::min<std::size_t>(diff.findings.size(), 4)))
            lines << qt(finding.message)
                         .replace(QRegularExpression("^in A[:,]"), tr("Here,"))
                         .replace(QRegularExpression("^in B[:,]"), tr("There,"));
        if (!diff.onlyInA.empty())
            lines << tr("Only here: ") + qt(joinFirst(diff.onlyInA));
        if (!diff.onlyInB.empty())
            lines << tr("Only there: ") + qt(joinFirst(diff.onlyInB));
        std::vector<std::string> settings;
        for (const SettingDifference& setting : diff.settings)
            settings.push_back(tr("%1 is %2 here and %3 there")
                                   .arg(qt(setting.name), jsonText(setting.a), jsonText(setting.b))
                                   .toStdString() +
                               (setting.scope.empty() ? "" : " (" + setting.scope + ")"));
        if (!settings.empty())
            lines << tr("Settings: ") + qt(joinFirst(settings, 3));
        if (!diff.notes.empty())
            lines << tr("Not counted as a difference: ") + qt(joinFirst(diff.notes, 3));
        m_verdict->showMessage(diff.equal && diff.findings.empty() ? Tone::Good : Tone::Warning, lines.join('\n'));

        m_differences = std::move(diff.differences);
        m_largest = 0;
        for (const TensorDifference& difference : m_differences)
            m_largest = std::isfinite(difference.maxAbsolute) ? std::max(m_largest, difference.maxAbsolute) : m_largest;
        m_table->setRowCount(m_differences.size());
        m_table->setPlaceholder(tr("None."));
        if (!m_differences.empty()) {
            m_table->setCurrentRow(0);
            showMaps(m_differences.front());
        }
    }

    void showMaps(const TensorDifference& difference) {
        m_maps->show();
        if (!difference.mismatch.empty())
            return m_maps->clear(qt(difference.mismatch));
        m_maps->showTensor({selection().checkpoint(),
                            difference.name,
                            difference.role == "weight" ? "" : difference.role,
                            {},
                            selection().baseline()},
                           difference.shape, difference.maxAbsoluteAt);
    }

    void select(const TensorDifference& difference) {
        const std::optional<Index> element =
            difference.mismatch.empty() ? elementAt(difference.maxAbsoluteAt, difference.shape) : std::nullopt;
        selection().setElement(difference.name, difference.role == "weight" ? std::string() : difference.role, element);
    }

    std::vector<TensorDifference> m_differences;
    double m_largest = 0;
    PathField* m_other = new PathField(workspace(), "other", tr("Compare With"), PathChoice::Folder);
    QLineEdit* m_absolute = named("absolute", new QLineEdit);
    QLineEdit* m_relative = named("relative", new QLineEdit);
    QCheckBox* m_weightsOnly = named("weights_only", new QCheckBox(tr("Weights only")));
    Banner* m_verdict = named("comparison", new Banner);
    SideBySide* m_maps = new SideBySide(backend());
    TableView* m_table = makeDifferenceTable();
    Pending m_comparing;
};

} // namespace

Page* makeComparePage(Workspace& workspace) {
    return new ComparePage(workspace);
}

} // namespace shardscope
