#include "views/inspector/distributions.h"

#include "views/common/theme.h"
#include "views/inspector/parts.h"

#include <QPainter>
#include <QPainterPath>

#include <numeric>

namespace shardscope {

class Distributions::Ridges : public QWidget {
public:
    Ridges(const Distributions& owner, std::string quantity, const QString& title)
        : m_owner(owner), m_quantity(std::move(quantity)), m_title(title) {
        setAccessibleName(title);
        setMinimumSize(150, 90);
        setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Expanding);
    }

protected:
    void paintEvent(QPaintEvent*) override {
        QPainter painter(this);
        painter.setFont(smallFont(true));
        painter.setPen(theme().text);
        painter.drawText(rect(), Qt::AlignTop | Qt::AlignHCenter, m_title);
        const std::vector<Ridge> ridges = ridgesToDraw();
        if (ridges.empty())
            return drawPlaceholder(painter, rect(), m_owner.m_placeholder);
        double low = HUGE_VAL;
        double high = -HUGE_VAL;
        for (const Ridge& ridge : ridges) {
            low = std::min(low, ridge.from);
            high = std::max(high, std::log10(ridge.histogram->edges.back()));
        }
        high = std::max(std::ceil(high), std::floor(low) + 1);
        low = std::floor(low);
        const QRectF area = QRectF(rect()).adjusted(52, 20, -18, -20);
        const auto xOf = [&](double value) {
            return area.left() + area.width() * std::max(0.0, std::log10(value) - low) / (high - low);
        };
        painter.setFont(smallFont());
        const int stride = static_cast<int>(std::ceil((high - low) * 44 / std::max(1.0, area.width())));
        for (auto power = static_cast<int>(high); power >= low; power -= stride) {
            const double x = xOf(std::pow(10, power));
            painter.setPen(theme().subtle);
            painter.drawLine(QLineF(x, area.top(), x, area.bottom()));
            painter.setPen(theme().muted);
            painter.drawText(QRectF(x - 24, area.bottom() + 3, 48, 16), Qt::AlignCenter,
                             power == 0 ? "1" : QString("1e%1").arg(power));
        }
        // Each ridge reaches into the rows above it, and the later ones are drawn in front.
        const double pitch = area.height() / (static_cast<double>(ridges.size()) + (ridges.size() > 1 ? 1.2 : 0));
        const double tallest = area.height() - pitch * static_cast<double>(ridges.size() - 1);
        const auto labelStride = static_cast<std::size_t>(std::ceil(14 / pitch));
        const QColor colour = m_quantity == quantity_name::update ? theme().series(3) : roleColour(m_quantity);
        painter.setRenderHint(QPainter::Antialiasing);
        for (std::size_t at = 0; at < ridges.size(); ++at) {
            const Histogram& histogram = *ridges[at].histogram;
            const double base = area.top() + tallest + pitch * static_cast<double>(at);
            const auto most = static_cast<double>(std::ranges::max(histogram.counts));
            QPainterPath path({xOf(histogram.edges.front()), base});
            for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin)
                path.lineTo(xOf(std::sqrt(histogram.edges[bin] * histogram.edges[bin + 1])),
                            base - tallest * static_cast<double>(histogram.counts[bin]) / most);
            path.lineTo(xOf(histogram.edges.back()), base);
            painter.setPen(QPen(colour, 1.2));
            painter.setBrush(theme().tint(colour, 0.3));
            painter.drawPath(path);
            painter.setPen(ridges[at].isFinite ? theme().muted : theme().nan);
            if ((ridges.size() - 1 - at) % labelStride == 0)
                painter.drawText(QRectF(0, base - 14, 46, 16), Qt::AlignRight | Qt::AlignVCenter,
                                 ridges[at].isFinite ? ridges[at].label : tr("NaN"));
        }
    }

private:
    struct Ridge {
        QString label;
        const Histogram* histogram;
        /// The axis starts at this power of ten, as a few values next to zero would squeeze all others.
        double from;
        bool isFinite;
    };

    std::vector<Ridge> ridgesToDraw() const {
        std::vector<Ridge> ridges;
        for (const LayerDistribution& step : m_owner.m_reply.steps)
            for (const QuantityStatistics& own : step.quantities) {
                const std::vector<Index>& counts = own.logHistogram.counts;
                const Index total = std::reduce(counts.begin(), counts.end());
                if (own.signal != m_quantity || total == 0)
                    continue;
                std::size_t first = 0;
                for (Index below = counts[0]; below < total / 500; below += counts[first])
                    ++first;
                ridges.push_back({step.step ? shortCountText(*step.step) : QString(), &own.logHistogram,
                                  std::log10(own.logHistogram.edges[first]),
                                  own.summary.nans + own.summary.infinities == 0});
            }
        return ridges;
    }

    const Distributions& m_owner;
    std::string m_quantity;
    QString m_title;
};

Distributions::Distributions(Backend& backend) : Card(tr("Distributions")), m_backend(backend) {
    setObjectName("distributions");
    body()->addLayout(
        row({new Ridges(*this, "exp_avg", tr("Momentum, |exp_avg|")),
             new Ridges(*this, "exp_avg_sq", tr("Variance, exp_avg_sq")),
             new Ridges(*this, std::string(quantity_name::update), tr("Update, |momentum| / √variance"))}));
}

void Distributions::showLayer(const DistributionsRequest& request) {
    m_reply = {};
    m_pending = {};
    m_placeholder = request.layer.empty() ? QString() : tr("Reading…");
    setNote(qt(request.layer));
    update();
    if (request.layer.empty())
        return;
    m_pending = m_backend.send(
        request,
        [this, layer = qt(request.layer)](DistributionsReply reply) {
            m_reply = std::move(reply);
            m_placeholder = tr("This layer has none");
            setNote(m_reply.steps.size() > 1 ? tr("%1, with a ridge for each saved step").arg(layer) : layer);
            update();
        },
        [this](const QString& message) { setNote(message); });
}

} // namespace shardscope
