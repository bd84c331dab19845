#include "engine/messages/analysis.h"
#include "engine/messages/checkpoint.h"
#include "views/common/theme.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

#include <QAction>
#include <QFormLayout>
#include <QPainter>

namespace shardscope {
namespace {

/// A stacked bar of what the files hold, with a line for each part.
class BytesByRole : public QWidget {
public:
    void setSummary(const InspectReply& summary) {
        m_parts.clear();
        for (const RoleBytes& role : summary.bytesByRole)
            m_parts.push_back({qt(role.role), role.bytes, ByteUse::Tensor});
        if (std::ssize(m_parts) > maxRoles) {
            for (auto part = m_parts.begin() + maxRoles; part != m_parts.end(); ++part)
                m_parts[maxRoles - 1].bytes += part->bytes;
            m_parts[maxRoles - 1].name = tr("other state");
            m_parts.resize(maxRoles);
        }
        if (summary.paddingBytes > 0)
            m_parts.push_back({tr("padding"), summary.paddingBytes, ByteUse::Padding});
        if (summary.unusedBytes > 0)
            m_parts.push_back({tr("unused storage"), summary.unusedBytes, ByteUse::Unused});
        setFixedHeight(16 + lineHeight * static_cast<int>(m_parts.size()));
        update();
    }

protected:
    void paintEvent(QPaintEvent*) override {
        double total = 0;
        for (const Part& part : m_parts)
            total += static_cast<double>(part.bytes);
        QPainter painter(this);
        painter.setRenderHint(QPainter::Antialiasing);
        double x = 0;
        int y = 16;
        for (const Part& part : m_parts) {
            const QColor colour =
                part.use == ByteUse::Tensor ? roleColour(part.name.toStdString()) : colourOf(part.use);
            const double length = width() * static_cast<double>(part.bytes) / std::max(total, 1.0);
            painter.setPen(Qt::NoPen);
            painter.setBrush(colour);
            painter.drawRoundedRect(QRectF(x, 0, std::max(length - 2, 1.0), 8), 2, 2);
            x += length;
            painter.drawPixmap(0, y + 5, swatchOf(colour));
            painter.setPen(theme().text);
            painter.drawText(QRect(18, y, width() - 100, lineHeight), Qt::AlignVCenter | Qt::TextSingleLine, part.name);
            painter.setPen(theme().muted);
            painter.drawText(QRect(0, y, width(), lineHeight), Qt::AlignVCenter | Qt::AlignRight,
                             bytesText(part.bytes));
            y += lineHeight;
        }
    }

private:
    static constexpr int lineHeight = 20;
    static constexpr int maxRoles = 7;
    struct Part {
        QString name;
        Index bytes = 0;
        ByteUse use = ByteUse::Tensor;
    };
    std::vector<Part> m_parts;
};

class SummaryPanel : public QFrame {
public:
    explicit SummaryPanel(Workspace& workspace) : m_workspace(workspace) {
        setObjectName("summary");
        setLook(this, "panel");
        m_facts->setHorizontalSpacing(14);
        m_facts->setVerticalSpacing(4);
        setLayout(column({column({m_name, m_folder}, 0), m_verdict, m_newer, m_facts, m_bytes, Stretch{}}, 12, 14));
        setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Maximum);
        addAction(tr("&Check Every Byte"), {"Ctrl+K"}, this, [this] { checkEveryByte(); })->setObjectName("deep_check");
        connect(&workspace.selection(), &Selection::changed, this, [this](Selection::Changes changes) {
            if (changes & Selection::Checkpoint)
                showFacts();
            if (changes & Selection::Findings)
                showVerdict();
        });
    }

private:
    void showFacts() {
        m_checking = {};
        m_sampling = {};
        const Selection& selection = m_workspace.selection();
        if (!selection.hasCheckpoint())
            return;
        const InspectReply& summary = selection.summary();
        sampleValues();
        showNewer(summary.findings);
        m_name->setText(leafText(summary.path));
        m_folder->setText(qt(summary.path).section('/', 0, -2));
        while (m_facts->rowCount() > 0)
            m_facts->removeRow(0);
        const auto add = [this](const QString& name, const QString& text) {
            auto* value = new ElidedLabel;
            value->setText(text);
            value->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
            m_facts->addRow(makeLabel(name, "muted"), value);
        };
        const bool hasFlavour = !summary.flavour.empty() && summary.flavour != summary.format;
        const QString format = qt(summary.format) + (hasFlavour ? ", " + qt(summary.flavour) : "");
        // The format takes two rows, because a form clips a label that wraps.
        add(tr("Format"), format.section(", ", 0, 2));
        if (const QString rest = format.section(", ", 3); !rest.isEmpty())
            add(tr("With"), rest);
        if (!summary.producer.empty())
            add(tr("Written by"), qt(summary.producer));
        if (!summary.family.empty())
            add(tr("Family"), qt(summary.family));
        if (summary.step)
            add(tr("Step"), countText(*summary.step));
        add(tr("Ranks"), topologyText(summary.topology));
        add(tr("Parameters"),
            tr("%1 in %2").arg(shortCountText(summary.parameters), countedText(summary.tensorCount, "tensor")));
        add(tr("On disk"), tr("%1 in %2").arg(bytesText(summary.storedBytes), countedText(summary.fileCount, "file")));
        m_bytes->setSummary(summary);
    }

    void sampleValues() {
        Selection& selection = m_workspace.selection();
        if (selection.checkpoint().plannedRun.has_value())
            return;
        m_sampling = m_workspace.backend().send(
            VerifyRequest{.checkpoint = selection.checkpoint()},
            [this, &selection](VerifyReply reply) {
                if (!selection.deepChecked() && !m_checking.active() && nonFiniteErrorIn(reply.findings))
                    selection.setFindings(std::move(reply.findings), false);
            },
            // The verdict says already that the values are not checked.
            [](const QString&) {});
    }

    void showNewer(const std::vector<Finding>& findings) {
        m_newer->hide();
        if (const auto newer = std::ranges::find(findings, "newer_checkpoint", &Finding::code);
            newer != findings.end()) {
            m_newer->showMessage(Tone::Warning, tr("A newer checkpoint lies beside it"), tr("Steps"),
                                 [this] { emit m_workspace.viewRequested("steps"); });
            m_newer->setToolTip(toolTipText({qt(newer->message)}));
        }
    }

    void showVerdict() {
        const Selection& selection = m_workspace.selection();
        if (selection.checkpoint().plannedRun.has_value())
            return m_verdict->showMessage(Tone::Note, tr("Planned: nothing is saved yet"));
        const std::vector<Finding>& findings = selection.findings();
        const Index errors = std::ranges::count(findings, Severity::Error, &Finding::severity);
        // A newer checkpoint has a banner of its own.
        const Index warnings = std::ranges::count_if(findings, [](const Finding& finding) {
            return finding.severity == Severity::Warning && finding.code != "newer_checkpoint";
        });
        if (errors > 0) {
            const QString text = nonFiniteErrorIn(findings) ? tr("Damaged: it holds NaN or Inf")
                                                            : tr("Damaged: %1").arg(countedText(errors, "problem"));
            m_verdict->showMessage(Tone::Bad, text, tr("Why?"), [this] { emit m_workspace.viewRequested("shards"); });
            return;
        }
        const QString remark = warnings > 0 ? "; " + countedText(warnings, "warning") : QString();
        // Green is for what was read.
        const Tone tone = warnings > 0 ? Tone::Warning : selection.deepChecked() ? Tone::Good : Tone::Note;
        if (selection.deepChecked())
            m_verdict->showMessage(tone, tr("Whole; every byte was checked") + remark);
        else
            m_verdict->showMessage(tone, tr("Whole by its headers; values not checked") + remark, tr("Check All"),
                                   [this] { checkEveryByte(); });
    }

    void checkEveryByte() {
        if (!m_workspace.selection().hasCheckpoint())
            return;
        m_verdict->showMessage(Tone::Note, tr("Reading every byte…"), tr("Cancel"), [this] {
            m_checking = {};
            showVerdict();
        });
        m_checking = m_workspace.backend().send(
            VerifyRequest{.checkpoint = m_workspace.selection().checkpoint(), .deep = true},
            [this](VerifyReply reply) { m_workspace.selection().setFindings(std::move(reply.findings), true); },
            [this](const QString& error) {
                m_verdict->showMessage(Tone::Bad, error, tr("Again"), [this] { checkEveryByte(); });
            });
    }

    Workspace& m_workspace;
    QLabel* m_name = new ElidedLabel("title");
    QLabel* m_folder = new ElidedLabel("caption");
    Banner* m_verdict = named("verdict", new Banner);
    Banner* m_newer = named("newer", new Banner);
    QFormLayout* m_facts = new QFormLayout;
    BytesByRole* m_bytes = new BytesByRole;
    Pending m_sampling;
    Pending m_checking;
};

} // namespace

QWidget* makeSummaryPanel(Workspace& workspace) {
    return new SummaryPanel(workspace);
}

} // namespace shardscope
