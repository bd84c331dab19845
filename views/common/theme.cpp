#include "views/common/theme.h"

#include <QApplication>
#include <QFile>
#include <QPalette>

#include <algorithm>
#include <array>
#include <span>

namespace shardscope {
namespace {

const Theme lightTheme{false,    0xf4f5f7, 0xffffff, 0xeceef2, 0xdadde4, 0x1c2230, 0x626b7d,
                       0x1f66d0, 0xffffff, 0x12805c, 0xa86400, 0xc9302c, 0xe6007e, 0x111111};
const Theme darkTheme{true,     0x14171d, 0x1c2028, 0x272c37, 0x343b48, 0xe4e8ef, 0x98a2b3,
                      0x6aa7ff, 0x0d1726, 0x4cc79a, 0xf0b34a, 0xff7b72, 0xff3da6, 0xffffff};
const Theme* current = &lightTheme;

QRgb along(std::span<const QRgb> stops, double fraction) {
    const double position = (fraction > 0 ? std::min(fraction, 1.0) : 0.0) * static_cast<double>(stops.size() - 1);
    const std::size_t low = std::min(static_cast<std::size_t>(position), stops.size() - 2);
    return blend(stops[low], stops[low + 1], position - static_cast<double>(low)).rgb();
}

QPalette paletteOf(const Theme& t) {
    QPalette palette(t.surface, t.window);
    palette.setColor(QPalette::Base, t.surface);
    palette.setColor(QPalette::AlternateBase, t.window);
    palette.setColor(QPalette::Highlight, t.tint(t.accent, 0.22));
    palette.setColor(QPalette::ToolTipBase, t.surface);
    palette.setColor(QPalette::Link, t.accent);
    palette.setColor(QPalette::Mid, t.border);
    palette.setColor(QPalette::PlaceholderText, t.muted);
    for (const auto role : {QPalette::WindowText, QPalette::Text, QPalette::ButtonText, QPalette::HighlightedText,
                            QPalette::ToolTipText}) {
        palette.setColor(role, t.text);
        palette.setColor(QPalette::Disabled, role, blend(t.muted, t.surface, 0.35));
    }
    return palette;
}

QString styleSheetOf(const Theme& t) {
    QFile file(":/theme/style.qss");
    file.open(QIODevice::ReadOnly);
    QString sheet = QString::fromUtf8(file.readAll());
    const std::initializer_list<std::pair<QString, QColor>> colours{
        {"window", t.window}, {"surface", t.surface},   {"subtle", t.subtle},
        {"border", t.border}, {"text", t.text},         {"muted", t.muted},
        {"accent", t.accent}, {"onAccent", t.onAccent}, {"faint", blend(t.muted, t.surface, 0.45)},
        {"good", t.good},     {"warning", t.warning},   {"bad", t.bad}};
    for (const auto& [name, colour] : colours)
        sheet.replace('@' + name + "Tint", t.tint(colour).name()).replace('@' + name, colour.name());
    return sheet;
}

} // namespace

QColor Theme::series(int index) const {
    static constexpr std::array<QRgb, 8> onLight{0x2b7bba, 0xe69f00, 0x1a9e77, 0xcc79a7,
                                                 0x6bb8e6, 0xd55e00, 0x7a6bbf, 0xa6a04a};
    static constexpr std::array<QRgb, 8> onDark{0x4a94d6, 0xe8a92e, 0x33b58c, 0xd68ab5,
                                                0x8ccbf0, 0xe57a35, 0x9a8ce0, 0xc4bd62};
    return (dark ? onDark : onLight)[static_cast<std::size_t>(index) % 8];
}

QColor Theme::tint(const QColor& colour, double strength) const {
    return blend(surface, colour, strength);
}

const Theme& theme() {
    return *current;
}

void applyTheme(bool dark) {
    current = dark ? &darkTheme : &lightTheme;
    if (qApp->styleSheet().isEmpty()) {
        QApplication::setStyle("Fusion");
        QFont font = QApplication::font();
        font.setFamilies({"Inter", font.family()});
        font.setPixelSize(13);
        QApplication::setFont(font);
    }
    QApplication::setPalette(paletteOf(*current));
    qApp->setStyleSheet(styleSheetOf(*current));
}

QRgb sequentialColour(double fraction) {
    static constexpr std::array<QRgb, 9> stops{0x440154, 0x472d7b, 0x3b528b, 0x2c728e, 0x21918c,
                                               0x28ae80, 0x5ec962, 0xaddc30, 0xfde725};
    return along(stops, fraction);
}

QRgb divergingColour(double fraction) {
    static constexpr std::array<QRgb, 7> onLight{0x123f7a, 0x3b7fc0, 0xa3c8e4, 0xf5f4f0, 0xf6c68b, 0xdb8022, 0x8a4206};
    static constexpr std::array<QRgb, 7> onDark{0xb5dcff, 0x4f9be0, 0x2a5482, 0x22262e, 0x7d5220, 0xe09232, 0xffdca3};
    return along(current->dark ? onDark : onLight, (fraction + 1) / 2);
}

QColor blend(const QColor& from, const QColor& to, double fraction) {
    const auto mix = [fraction](int a, int b) { return qRound(a + (b - a) * fraction); };
    return {mix(from.red(), to.red()), mix(from.green(), to.green()), mix(from.blue(), to.blue())};
}

QColor readableOn(const QColor& background) {
    return qGray(background.rgb()) > 140 ? QColor(0x10141c) : QColor(Qt::white);
}

QFont smallFont(bool bold) {
    QFont font = QApplication::font();
    font.setPixelSize(11);
    font.setWeight(bold ? QFont::DemiBold : QFont::Normal);
    return font;
}

QFont fixedFont() {
    QFont font("monospace");
    font.setStyleHint(QFont::Monospace);
    font.setPixelSize(12);
    return font;
}

} // namespace shardscope
