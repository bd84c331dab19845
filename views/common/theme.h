#pragma once

// Every colour on screen comes from here. Widgets get QEvent::PaletteChange when the theme changes.

#include <QColor>
#include <QFont>

namespace shardscope {

struct Theme {
    bool dark = false;
    QColor window;
    /// Cards, plots and fields.
    QColor surface;
    /// Tracks, and rows under the pointer.
    QColor subtle;
    QColor border;
    QColor text;
    QColor muted;
    QColor accent;
    QColor onAccent;
    QColor good;
    QColor warning;
    QColor bad;
    /// Not-a-number and infinite values; neither is on a scale below.
    QColor nan;
    QColor infinity;

    /// For things that are only different, after Okabe and Ito. It repeats after eight.
    QColor series(int index) const;
    /// `colour` as a faint background.
    QColor tint(const QColor& colour, double strength = 0.14) const;
};

const Theme& theme();
/// Sets the application's style, font and palette.
void applyTheme(bool dark);

/// Viridis, for 0 to 1: it rises in lightness, so it reads without colour vision.
QRgb sequentialColour(double fraction);
/// Blue through the theme's neutral to orange, for -1 to 1.
QRgb divergingColour(double fraction);
QColor blend(const QColor& from, const QColor& to, double fraction);
/// Black or white.
QColor readableOn(const QColor& background);

/// For axis labels, legends and captions.
QFont smallFont(bool bold = false);
QFont fixedFont();

} // namespace shardscope
