#pragma once

// Every colour on screen comes from here. Widgets get QEvent::PaletteChange when the theme changes.

#include <QColor>
#include <QFont>

namespace shardscope {

struct Theme {
    bool dark = false;
    QColor window;
    /// Cards, plots and fields have this background.
    QColor surface;
    /// Tracks, and rows under the pointer, have this one.
    QColor subtle;
    QColor border;
    QColor text;
    QColor muted;
    QColor accent;
    QColor onAccent;
    QColor good;
    QColor warning;
    QColor bad;
    /// These mark NaN and infinite values. Neither is on a scale below.
    QColor nan;
    QColor infinity;

    /// Tells things apart with the palette of Okabe and Ito, which repeats after eight.
    QColor series(int index) const;
    /// Makes a faint background of `colour`.
    QColor tint(const QColor& colour, double strength = 0.14) const;
};

const Theme& theme();
/// Sets the application's style, font and palette.
void applyTheme(bool dark);

/// Maps 0 to 1 to viridis, which rises in lightness and so reads without colour vision.
QRgb sequentialColour(double fraction);
/// Maps -1 to 1 to blue, the theme's neutral and orange.
QRgb divergingColour(double fraction);
QColor blend(const QColor& from, const QColor& to, double fraction);
QColor readableOn(const QColor& background);

/// Axis labels, legends and captions use this.
QFont smallFont(bool bold = false);
QFont fixedFont();

} // namespace shardscope
