#pragma once

#include "engine/messages/runs.h"

#include <QWidget>

namespace shardscope {

/// Rows of stacked bars on one scale, with a key. Of more rows than fit, it says how many it leaves out.
class BarChart : public QWidget {
public:
    struct Row {
        QString label;
        std::vector<double> values;
        /// The note stands at the right. Without one, the sum is shown.
        QString note = {};
        /// Predictions are drawn paler.
        bool pale = false;
        bool emphasized = false;
    };
    using Format = std::function<QString(double)>;

    BarChart(const QString& name, Format format);
    /// With one part or more than eight there is no key.
    void setRows(QStringList parts, std::vector<Row> rows, QString placeholder = {});
    const std::vector<Row>& rows() const { return m_rows; }
    QSize sizeHint() const override;
    QSize minimumSizeHint() const override;

protected:
    void paintEvent(QPaintEvent* event) override;
    bool event(QEvent* event) override;

private:
    /// Returns its height; without a painter it only measures.
    int drawKey(QPainter* painter) const;
    int rowHeight() const;
    int shownRows() const;
    QString ownMetadataOf(const Row& row) const;

    Format m_format;
    QStringList m_parts;
    std::vector<Row> m_rows;
    QString m_placeholder;
};

QString bytesLabel(double bytes);
/// Returns a text such as "0.42 ms", "3.1 s" or "2 h 05 min".
QString durationText(double seconds);

QStringList memoryParts();
/// Returns the values for memoryParts() at the prediction's peak, or in one phase.
std::vector<double> memoryValues(const MemoryPrediction& memory, std::string_view phase = {});
std::vector<double> memoryValues(const MemoryEvent& memory, std::string_view phase = {});
/// Returns the phase's peak, or the highest of all if `phase` is empty.
std::optional<Index> peakOf(const std::vector<PhaseMemory>& phases, std::string_view phase);

} // namespace shardscope
