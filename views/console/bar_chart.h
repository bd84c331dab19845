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
    QString noteOf(const Row& row) const;

    Format m_format;
    QStringList m_parts;
    std::vector<Row> m_rows;
    QString m_placeholder;
};

QString bytesLabel(double bytes);

QStringList memoryParts();
/// Returns the phase's peak, or the highest of all if `phase` is empty.
std::optional<Index> peakOf(const std::vector<PhaseMemory>& phases, std::string_view phase);

/// Returns the values for memoryParts() at the peak of a prediction or an event, or in one phase. What a phase takes
/// beyond the lasting state is buffers, as far as those go, and then activations.
template <class Memory>
std::vector<double> memoryValues(const Memory& memory, std::string_view phase = {}) {
    const Index state = memory.weights + memory.gradients + memory.optimizer;
    const Index rest = std::max<Index>(0, peakOf(memory.phases, phase).value_or(state) - state);
    const Index buffers = std::min(memory.buffers, rest);
    const std::array bytes{memory.weights, memory.gradients, memory.optimizer, buffers, rest - buffers};
    return {bytes.begin(), bytes.end()};
}

} // namespace shardscope
